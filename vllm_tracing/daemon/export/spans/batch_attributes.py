"""What the spans of a freeze and of a crash say of the unfinished batches."""

from collections.abc import Sequence

from vllm_tracing.daemon.export.otlp.model import Link
from vllm_tracing.daemon.journeys.batches import Batches
from vllm_tracing.daemon.journeys.core import CoreRequest
from vllm_tracing.schema import settings
from vllm_tracing.schema.engine import Batch
from vllm_tracing.schema.formatting import count
from vllm_tracing.schema.records import CORE_SPAN_ID, DECISION, REFUSED_BY_CALLER, SAMPLED, TRACE_ID

_MOST_NAMED = 128


def batch_of(batches: Batches) -> Batch:
    batch = Batch(running=batches.running, waiting=batches.waiting, kv_usage=batches.kv_usage)
    if batches.plans:
        batch.steps = [str(plan.step) for plan in batches.plans]
        batch.size, batch.joined = batches.size, len(batches.joined)
        batch.prefill_tokens, batch.decode_tokens = batches.prefill_tokens, batches.decode_tokens
        batch.request_ids = _ids(batches.members) or None
        batch.joined_ids = _ids(batches.joined) or None
    return batch


def batch_links(batches: Batches) -> list[Link]:
    keys = [request.queued.join_key for request in _nameable(batches.members)]
    return [Link(key[TRACE_ID], key[CORE_SPAN_ID]) for key in keys if key[DECISION] == SAMPLED]


def batch_words(batches: Batches) -> str:
    """Such as "step 7, with 3 requests (1 had just joined) and 512 prefill tokens"."""
    numbers = " and ".join(str(plan.step) for plan in batches.plans)
    words = f"step{'s' * (len(batches.plans) > 1)} {numbers}, with {count(batches.size, 'request')}"
    if batches.joined:
        words += f" ({len(batches.joined)} had just joined)"
    if batches.prefill_tokens:
        words += f" and {count(batches.prefill_tokens, 'prefill token')}"
    return words


def _nameable(requests: Sequence[CoreRequest]) -> list[CoreRequest]:
    if not settings.names_culprits():
        return []
    allowed = [one for one in requests if one.queued.join_key[DECISION] != REFUSED_BY_CALLER]
    return allowed[:_MOST_NAMED]


def _ids(requests: Sequence[CoreRequest]) -> list[str]:
    ids = [request.usage.request_id for request in _nameable(requests)]
    return list(dict.fromkeys(filter(None, ids)))
