"""Finding the spans that are about an engine, among all that a server exported."""

import re
from collections import defaultdict

from msgspec.structs import replace

from tests.support.waiting import eventually
from vllm_tracing import timeline
from vllm_tracing.schema import names


def named(spans, name, **attributes):
    """A keyword such as `freeze_state` stands for the attribute `vllm.freeze.state`."""
    wanted = {f"vllm.{key.replace('_', '.', 1)}": value for key, value in attributes.items()}
    return [s for s in list(spans) if s.name == name and wanted.items() <= s.attributes.items()]


def wait_for_one(server, name, **attributes):
    found = eventually(lambda: named(server.receiver.spans, name, **attributes), name, 60)
    assert len(found) == 1, found
    return found[0]


def stages_of(startup, spans):
    """By name, each with the name of the span that it is in."""
    trace = {span.span_id: span for span in list(spans) if span.trace_id == startup.trace_id}
    stages = {}
    for span in trace.values():
        if span is not trace[startup.span_id]:
            parent = trace[span.parent_id]
            assert parent.start_ns <= span.start_ns <= span.end_ns <= parent.end_ns
            stages[span.name.removeprefix(names.STAGE_SPAN_PREFIX)] = span, parent.name
    return stages


def seconds_of(spans, engine=0):
    """The timeline, by Unix second."""
    seconds = defaultdict(timeline.Second)
    for span in named(spans, names.TIMELINE_SPAN, engine_index=engine):
        for at, second in timeline.decode(span.start_ns, span.end_ns, span.attributes).items():
            seconds[at].add(second)
    return seconds


def total_of(seconds):
    total = timeline.Second()
    for second in seconds:
        total.add(replace(second, busy=0.0))  # Past 1, it would be taken for a repeated second.
    return total


def saved_dump(server, reason):
    """The path that the log names."""
    pattern = rf"vllm-tracing explain (\S+-{reason}\.jsonl\.gz)"
    return eventually(lambda: re.findall(pattern, server.log), f"the {reason} dump")[-1]


def frozen_seconds(server, of):
    points = server.receiver.latest(names.FROZEN.name)
    return max((p.value for p in points if p.attributes["vllm.freeze.of"] == of), default=None)
