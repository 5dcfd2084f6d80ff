"""What a trace file says of itself: its format, and what it lacks of the traffic."""

from vllm_tracing.schema import names
from vllm_tracing.schema.attributes import Amount, Count, Spanned, attribute

# The resource of every span says this. Files of 0.1.0 and 0.2.0, formats 1 and 2, do not.
FORMAT_ATTRIBUTE, FORMAT = "vllm.tracing.format", 3


class CoverageNote(Spanned):
    """It goes where the timeline goes.

    One with no length begins each file, and marks each change, each minute and the server's end.
    One with a length counts what is missing from that period.
    """

    span_name = names.COVERAGE_SPAN

    sampler: str | None = attribute("vllm.coverage.sampler")
    """The sampler in force; `recorder` in a dump."""
    ratio: Amount | None = attribute("vllm.coverage.ratio")
    """The share of requests that it samples. Absent for a plug-in."""
    paused: bool = attribute("vllm.coverage.paused", False)
    """True if tracing was paused, so that requests were not even counted."""
    unsampled_requests: Count = attribute("vllm.coverage.unsampled_requests", 0)
    """Requests that sampling or their caller left out."""
    shed_requests: Count = attribute("vllm.coverage.shed_requests", 0)
    """Requests that were shed under overload."""
    dropped_records: Count = attribute("vllm.coverage.dropped_records", 0)
    """Records that were lost, so traces are partial or missing."""
    dropped_spans: Count = attribute("vllm.coverage.dropped_spans", 0)
    """Spans that could not be written to the file."""
