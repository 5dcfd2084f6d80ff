"""A KV connector whose remote store holds what each request says it holds."""

import dataclasses
import time
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.outputs import KVConnectorOutput

from vllm_tracing.simulator import orders


@dataclasses.dataclass
class Transfers(base.KVConnectorMetadata):
    """The scheduler's side keeps the time of the transfers. The worker only reports this back."""

    ended: Any


def _for_decode_node(request: Any) -> dict[str, Any] | None:
    """What a prefill node answers with, as NIXL's connector does."""
    if not (request.kv_transfer_params or {}).get("do_remote_decode"):
        return None
    return {"do_remote_prefill": True, "remote_request_id": request.request_id}


class SimulatedConnector(base.KVConnectorBase_V1):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any = None) -> None:
        super().__init__(vllm_config, role, *([] if kv_cache_config is None else [kv_cache_config]))
        self._block_size: int = vllm_config.cache_config.block_size
        self._loads_end_at: dict[str, float] = {}
        self._sends_end_at: dict[str, float] = {}
        self._failed_blocks: set[int] = set()
        self._loaded: set[str] = set()

    def _blocks_held(self, request: Any) -> int:
        tokens = orders.of(request.sampling_params).remote_tokens
        return int(min(tokens, request.num_prompt_tokens - 1)) // self._block_size

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int, bool]:
        new = self._blocks_held(request) * self._block_size - num_computed_tokens
        if new <= 0 or request.request_id in self._loaded:
            return 0, False
        return new, orders.of(request.sampling_params).remote_fails != 1

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if not num_external_tokens:
            return
        self._loaded.add(request.request_id)
        asked = orders.of(request.sampling_params)
        if asked.remote_fails:
            last_block = blocks.get_block_ids()[0][self._blocks_held(request) - 1]
            self._failed_blocks.add(last_block)
        if asked.remote_fails != 1:
            self._loads_end_at[request.request_id] = time.time() + asked.remote_seconds

    def build_connector_meta(self, scheduler_output: Any) -> Transfers:
        loaded, sent = _take_due(self._loads_end_at), _take_due(self._sends_end_at)
        ended = KVConnectorOutput(finished_recving=loaded, finished_sending=sent)
        ended.invalid_block_ids, self._failed_blocks = self._failed_blocks, set()
        return Transfers(ended if loaded or sent or ended.invalid_block_ids else None)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, Any]:
        self._loaded.discard(request.request_id)
        if seconds := orders.of(request.sampling_params).keep_seconds:
            self._sends_end_at[request.request_id] = time.time() + seconds
        return seconds > 0, _for_decode_node(request)

    def _no_tensors_to_move(self, *args: Any, **kwargs: Any) -> None:
        return None

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _no_tensors_to_move


def _take_due(due_at: dict[str, float]) -> set[str]:
    done = {request_id for request_id, due in due_at.items() if due <= time.time()}
    for request_id in done:
        del due_at[request_id]
    return done
