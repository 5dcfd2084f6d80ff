"""Pairs the two halves of a request that a proxy sent to a prefill node and then a decode node."""

from collections.abc import Sequence
from typing import NamedTuple

from vllm_tracing.analysis.model import Request
from vllm_tracing.analysis.wording import count, duration

_NEAR_NS = 60 * 10**9


class Handover(NamedTuple):
    prefill: Request
    decode: Request

    @property
    def between(self) -> float:
        """From the prefill node's response to the arrival at the decode node, by their clocks."""
        return (self.decode.start_ns - self.prefill.end_ns) / 1e9

    @property
    def same_clock(self) -> bool:
        return self.prefill.server.host == self.decode.server.host

    @property
    def kv_load(self) -> float | None:
        """The decode node's wait for the connector."""
        return self.decode.verdict.ledger.get("queue_remote_kv")

    @property
    def transferred_tokens(self) -> int:
        return max((core.external_cached_tokens or 0 for core in self.decode.cores), default=0)

    @property
    def start_ns(self) -> int:
        return min(self.prefill.start_ns, self.decode.start_ns)

    @property
    def end_ns(self) -> int:
        return max(self.prefill.end_ns, self.decode.end_ns)

    @property
    def first_token(self) -> float | None:
        """The client's tokens all come from the decode node."""
        own = self.decode.first_token
        return None if own is None else own + (self.decode.start_ns - self.start_ns) / 1e9

    def describe(self) -> str:
        text = f"Prefill took {duration(self.prefill.seconds)} on {self.prefill.server.name}. "
        name = self.decode.server.name
        if self.between >= 0:
            text += f"It reached {name} {duration(self.between)} later"
        else:
            text += f"It had reached {name} {duration(-self.between)} before that ended"
        if self.transferred_tokens:
            text += f", which loaded the KV cache of {count(self.transferred_tokens, 'token')}"
            text += f" in {duration(self.kv_load)}." if self.kv_load else "."
        else:
            text += ", which loaded no KV cache from a connector."
        if self.first_token is not None:
            text += f" The first token (TTFT) came {duration(self.first_token)} after it began."
        if not self.same_clock:
            text += " Times across the two hosts are only as good as their clocks agree."
        return text


def _fits(prefill: Request, decode: Request) -> bool:
    """The proxy asks the prefill node for one token, and gives both nodes the same request id."""
    if prefill.server is decode.server or prefill.output_tokens != 1 or prefill.core_only:
        return False
    if decode.core_only or abs(decode.start_ns - prefill.end_ns) > _NEAR_NS:
        return False
    if prefill.input_tokens != (decode.input_tokens or prefill.input_tokens):
        return False
    pair = Handover(prefill, decode)
    if pair.transferred_tokens or pair.kv_load:
        return True
    # A transfer that failed shows no tokens. A shared trace alone could be any two calls.
    return prefill.id == decode.id and (decode.output_tokens or 0) > 1


def handover_of(request: Request, requests: Sequence[Request]) -> Handover | None:
    """None unless exactly one other request fits, or one fits by its id."""
    namesakes = [r for r in requests if r.id == request.id and r is not request]
    same_trace = [r for r in requests if r.trace_id == request.trace_id and r is not request]
    for others in (namesakes, same_trace):
        pairs = [Handover(*pair) for r in others for pair in ((request, r), (r, request))]
        if len(fitting := [pair for pair in pairs if _fits(*pair)]) == 1:
            return fitting[0]
    return None
