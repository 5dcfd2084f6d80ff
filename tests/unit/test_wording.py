"""A verdict's sentences, in an order that cannot mislead."""

import pytest

from vllm_tracing.daemon.causes.ledger import Ledger
from vllm_tracing.daemon.causes.usage import RequestUsage
from vllm_tracing.daemon.causes.verdict import Blame, Finding
from vllm_tracing.daemon.causes.wording import Details, Wording
from vllm_tracing.schema.verdict import Verdict


@pytest.mark.parametrize("waited", [0.4, 3.0])
def test_a_culprit_follows_its_own_loss_and_not_the_other(waited):
    times = {"own_decode": 1.0, "others_prefill": 0.6, "queue_max_num_seqs": waited}
    usage = RequestUsage("0" * 57)
    usage.request_id = "long"
    ledger = Ledger(0, round(sum(times.values()) * 1e9), None)
    ledger.times = times
    culprit = Blame("others_prefill", ["others_prefill"], 0.5, None, usage, 9000)
    finding = Finding(Verdict(), ledger, unusual="queue_max_num_seqs", culprit=culprit)
    sentences = list(Wording(finding, Details(), lambda tenant: True).sentences())
    [at] = [at for at, sentence in enumerate(sentences) if sentence.startswith("Request long")]
    assert len(sentences) == 3 and "600 ms" in sentences[at - 1]
    assert "caused 500 ms of that" in sentences[at]
    assert ("600 ms" in sentences[0]) == (waited < 0.6)
