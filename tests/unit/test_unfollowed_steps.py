"""A core that lost track of its steps can give two different moments one step number."""

import pytest

from vllm_tracing.daemon.causes.slow_steps import Evidence
from vllm_tracing.daemon.causes.usage import RequestUsage
from vllm_tracing.daemon.journeys.core import CoreRequest
from vllm_tracing.daemon.journeys.engine import EngineLog
from vllm_tracing.schema.records import JOIN_KEY_LENGTH, CoreEnd, Queued


@pytest.mark.parametrize(("tokens", "phase"), [(1, "prefill"), (2, "decode")])
def test_the_token_count_says_whether_it_decoded(tokens, phase):
    queued = Queued(1, 1, "1" * JOIN_KEY_LENGTH, 0, 100, 8, tokens, None)
    core_request = CoreRequest.enqueue(
        queued, EngineLog({}, Evidence()), RequestUsage(queued.join_key), "journey"
    )
    core_request.ended(CoreEnd(queued, (2, 400), "length", (1, 200), (2, 300), tokens, *[None] * 4))
    assert (core_request.milestones[-1].name, core_request.milestones[-1].phase) == (
        "FIRST_TOKEN",
        phase,
    )
