"""A notable verdict with its culprit, words and advice, as far as one reader may see them."""

from msgspec.structs import replace

from vllm_tracing.daemon.causes.remedies import remedy
from vllm_tracing.daemon.causes.verdict import Finding
from vllm_tracing.daemon.causes.wording import Details, MaySee, Wording
from vllm_tracing.schema import settings
from vllm_tracing.schema.advice import LONGEST_CHUNK
from vllm_tracing.schema.causes import advice_for
from vllm_tracing.schema.records import NO_SPAN, REQUEST_SPAN_ID
from vllm_tracing.schema.verdict import Culprit, Verdict


def shown_to(finding: Finding, details: Details, may_see: MaySee) -> tuple[Verdict, dict[str, str]]:
    """With the keys of its culprit and of whoever held up its stream, by their spans' ids."""
    wording, verdict, keys = Wording(finding, details, may_see), replace(finding.verdict), []
    verdict.text = " ".join(wording.sentences())
    verdict.slow_step_detail = wording.slow_step_detail()
    subject, chunk = remedy(finding, details)
    known = {**finding.history.settings} if finding.history else {}
    if (blame := finding.culprit) is not None:
        culprit = verdict.culprit = Culprit(blame.seconds, blame.cause)
        usage = blame.usage
        if usage and usage.key[REQUEST_SPAN_ID] != NO_SPAN and settings.names_culprits():
            culprit.span_id = usage.key[REQUEST_SPAN_ID]
        if may_see(blame.tenant):
            culprit.tenant, culprit.prefill_tokens = blame.tenant, blame.tokens or None
            known[LONGEST_CHUNK] = chunk  # It tells of the culprit's prompt.
            if usage is not None:
                culprit.request_id = usage.request_id
                keys.append(usage.key)
    if details.hold and (blocker := details.hold.blocker) and may_see(blocker.tenant):
        keys.append(blocker.request_key)
    if advice := advice_for(subject, known):
        verdict.advice, verdict.advice_for = advice.text, subject
    return verdict, {key[REQUEST_SPAN_ID]: key for key in keys if key[REQUEST_SPAN_ID] != NO_SPAN}
