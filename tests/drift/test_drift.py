"""Every hook and every field, removed, retyped and raising, on live engines.

script.py plays the runs and conftest.py adds what reached the receiver. Each test is one promise,
and lists every run that breaks it.
"""

import ast
import collections

import pytest

from tests.drift import hook_faults, passing_through
from tests.support.process import ROOT
from vllm_tracing import guard
from vllm_tracing.probe.extractors import engine_settings, shape
from vllm_tracing.probe.hooks import HOOKS

pytestmark = pytest.mark.guard_fires

# These are optional, and so is all that we read from them, so neither fault is news.
EITHER = (
    *("Scheduler.waiting", "Scheduler.kv_holding_waiting", "Scheduler.async_kv_waiting"),
    *("Scheduler.kv_cache_config", "KVCacheGroupSpec.kv_cache_spec", "VllmConfig.cache_config"),
    *("VllmConfig.scheduler_config", "VllmConfig.kv_transfer_config", "ModelConfig.dtype"),
    *("EngineCoreRequest.sampling_params", "AsyncLLM.renderer", "State.args", "Request._json"),
    *("Renderer._executor", "Renderer._mm_executor"),
    *("scope.request", "scope.raw_request", "Error.parameter", "SamplingParams.extra_args"),
    *("ErrorResponse.error", "ErrorInfo.message", "ErrorInfo.param"),
    *(".manager_config", "ManagerConfig.manager_cls", "ManagerConfig.params", ".sliding_window"),
    *("KVCacheGroup.block_size", "VllmConfig.compilation_config", "KVCacheManager.coordinator"),
)
# Only some releases or requests have these, so that their absence is no news.
MAY_VANISH = (
    *("EngineCoreOutput.prefill_stats", "Detokenizer.num_output_tokens", "Detokenizer.output_text"),
    *("RequestState.external_req_id", "RequestState.remote_prefill_cached_tokens"),
    *("Request.resumable", "Request.spec_decode_metrics", "Request.structured_output_request"),
    *("Scheduler._pause_state", "Scheduler.block_size", "Scheduler.max_num_active_reqs"),
    *("Scheduler.num_lookahead_tokens", "Scheduler.num_waiting_for_streaming_input"),
    *("KVCacheManager.watermark_blocks", "ParallelConfig.data_parallel_index"),
    *("FastAPI.root_path", "State.engine_client", "State.vllm_config", "scope.request_metadata"),
    *("State.openai_serving_models", "OpenAIServingModels.base_model_paths"),
    *("RequestQueue.peek_request", "KVCacheManager.allocate_slots", "Request.block_hashes"),
    *("Scheduler._admits_inflight_kv_load", "Scheduler._mamba_block_aligned_split"),
    *("Scheduler._try_schedule_encoder_inputs", "Connector.get_num_new_matched_tokens"),
    *("Scheduler.hash_block_size", "Scheduler.kv_cache_config", "KVCacheConfig.kv_cache_groups"),
    *("KVCacheGroupSpec.kv_cache_spec", "SpeculativeConfig.max_num_new_slots_for_drafting"),
    *("ParallelConfig.distributed_executor_backend", "Namespace.api_key", "Error.parameter"),
    *("EngineCoreRequest.mm_features", "EngineCoreRequest.priority"),
    *("SamplingParams.structured_outputs", ".single_type_managers"),
    *("Request.has_failed_kv_load", "Request.num_stale_output_tokens", "Executor._max_workers"),
    *("Request.prefix_cache_hit_limit", "Request.shared_prefix_boundary"),
    *("Scheduler._ec_transfer_pending", "Scheduler.num_prefill_lookahead"),
    *("Scheduler.num_spec_tokens", "Scheduler.prefill_chunk_alignment", "Scheduler.prefill_hold"),
    *("SamplingParams.guided_decoding", "UsageInfo.completion_tokens_details"),
    *("EngineCoreRequest.session_id", *(f"SamplingParams.{name}" for name in shape._UNSET)),
    *EITHER,
    # The settings that we report, and the sections that hold them.
    *(f"Config.{name}" for path in engine_settings._PATHS.values() for name in path.split(".")),
)
# We ask of these only whether they are there, or they are of several types already.
ANY_TYPE = (
    *("Scheduler.connector", "Request.structured_output_request", "._grammar"),
    *("FastAPI.state", "State.engine_client", "State.vllm_config", "State.openai_serving_models"),
    *("SchedulerOutput.scheduled_encoder_inputs", "ParallelConfig.distributed_executor_backend"),
    *("BatchRequestInput.body", "BatchRequestOutput.error", "StructuredOutputsParams.grammar"),
    *EITHER,
)
# The last reads its argument only in a process that has no engine.
TAKE_ANY_ARGUMENT = (
    *("JSONResponse.render", "LLMEngine.add_request"),
    "CoreEngineProcManager.__init__",
)
# Without one of these, one side of the trace or its phases are lost.
HOLD_THE_TRACE_TOGETHER = (
    *("Request.request_id", "Request.trace_headers", "Request.num_output_tokens"),
    *("Scheduler.requests", "SchedulerOutput.num_scheduled_tokens", "Scheduler.__init__"),
    *("Scheduler.add_request", "Scheduler.schedule", "Scheduler.update_from_output"),
    *("OutputProcessor.add_request", "OutputProcessor.request_states"),
)
MOST_FIELDS_OF_AN_OBJECT = 5  # Those of a new Request.
LEAST_LEFT, LEAST_LEFT_WITHOUT_THOSE = 0.8, 0.2
# Nothing else tells that an offline engine has died, so its requests stay open while it exists.
HEAR_OF_A_CRASH = ("LLMEngine.step", "LLMEngine.output_processor", "Scheduler.shutdown")
# Without the hook, the trace tells the truth as the engine sees it.
SEEN_FROM_THE_ENGINE = {
    "LLM.chat": ("gen_ai.operation.name", "gen_ai.input.messages"),  # A rendered prompt.
    **dict.fromkeys(("run_request", "BatchRequestInput.url"), ("gen_ai.operation.name",)),
    # vLLM fails the requests in flight, as it does when its engine dies.
    "AsyncLLM.shutdown": ("vllm.outcome", "reason", "reasons", "status", "error.type"),
    **dict.fromkeys(
        ("FastAPI.__call__", "FastAPI.state", "State.engine_client + State.vllm_config"),
        ("gen_ai.operation.name", ".messages", "gen_ai.request.id", "gen_ai.response.id"),
    ),
}
# Read only after what these small engines cannot stage: an output that carries an error, media,
# reasoning, a pipeline, and throttled or held prefills.
NOT_REACHED = {"code", "modality", "reasoning_tokens", "scheduler"}
NOT_REACHED |= {"prefill_capacity_bound", "hold"}


@pytest.fixture(scope="module")
def faulty(drift):
    """Each run with a fault that took effect, beside the healthy run of its scenario."""
    healthy = {run["scenario"]: run for run in drift.runs if not run["subject"] and run["keep"]}
    return [
        (run, healthy.get(run["scenario"]))
        for run in drift.runs
        if run["subject"] and run["bitten"]
    ]


def none_of(problems):
    lines = [f"{run['subject']} {run['fault']}, in {run['scenario']}: {x}" for run, x in problems]
    assert not lines, "\n".join(["", *lines])


def unheard_crash(run):
    return run["scenario"] == "crash" and run["subject"].endswith(HEAR_OF_A_CRASH)


def test_the_healthy_runs_are_whole(drift):
    for run in drift.runs:
        if not run["subject"]:
            assert "raised" not in run["responses"], run["responses"]["raised"]
            assert (run["warnings"], run["left"]) == ([], 0), run["scenario"]
    stated = collections.defaultdict(set)
    for run in drift.runs:
        for (_, what), value in () if run["subject"] else run["facts"]:
            stated[what.partition("#")[0]].add(str(value))
    reasons = {"max_num_seqs", "token_budget", "kv_cache", "lora_slots", "grammar", "remote_kv"}
    assert stated["wait"] >= {*reasons, "paused"}
    outcomes = {"success", "abort", "validation_error", "engine_error", "shutdown"}
    assert stated["vllm.outcome"] == outcomes
    assert stated["vllm.preemption.count"] > {"0"} < stated["gen_ai.usage.cache_read.input_tokens"]


def _names_in_the_extractors():
    """The last argument that is text in a call of `read` or the like, and the keys of `Fields`."""
    for path in (ROOT / "vllm_tracing/probe/extractors").glob("*.py"):
        for call in ast.walk(ast.parse(path.read_text())):
            function = isinstance(call, ast.Call) and getattr(call.func, "id", None)
            if function == "Fields":
                yield from (key.value for key in call.args[1].keys if key)
            elif function in ("read", "optional", "field"):
                name = call.args[0 if function == "field" else 2]
                if isinstance(name, ast.Constant):
                    yield from name.value.split(".")


def test_no_field_and_no_hook_is_left_out(drift):
    asked = {field.partition(".")[2] for field in drift.results["asked"]}
    assert set(_names_in_the_extractors()) - asked == NOT_REACHED, "a scenario must reach it"
    # Only a field that is None throughout keeps its type, and only a dict cannot raise.
    idle = [run for run in drift.runs if not run["bitten"] and run["fault"] != "retyped"]
    none_of((run, "no effect") for run in idle if not run["subject"].startswith("scope."))
    tried = {run["subject"] for run in drift.runs}
    assert {hook_faults.label(hook) for hook in HOOKS if hook.needed} - tried == set()


def test_responses_stay_the_same(faulty):
    none_of(
        (run, run["responses"])
        for run, healthy in faulty
        if healthy and run["responses"] != healthy["responses"]
    )


def test_nothing_wrong_is_stated(faulty):
    def wrong(run, healthy):
        truth = dict(healthy["facts"])
        excused = SEEN_FROM_THE_ENGINE.get(run["subject"].rpartition(":")[2], ())
        stated = [fact for fact in run["facts"] if not fact[0][1].endswith(excused)]
        return [(key, value) for key, value in stated if truth.get(key, ...) != value]

    none_of((run, found) for run, healthy in faulty if healthy and (found := wrong(run, healthy)))


def test_the_rest_of_the_trace_survives(faulty):
    def kept(run, healthy):
        return len(dict(run["facts"]).keys() & dict(healthy["facts"])) / len(healthy["facts"])

    def least(run):
        central = any(name in run["subject"] for name in HOLD_THE_TRACE_TOGETHER)
        return LEAST_LEFT_WITHOUT_THOSE if central else LEAST_LEFT

    none_of(
        (run, f"{share:.0%} is left")
        for run, healthy in faulty
        if healthy and not unheard_crash(run) and (share := kept(run, healthy)) < least(run)
    )


def test_there_is_one_warning(drift, faulty):
    def as_promised(run):
        subject, fault = run["subject"], run["fault"]
        sites = [line.partition(":")[0] for line in run["warnings"] if guard.FAILURE_MARK in line]
        if run["needed"] is False and fault in hook_faults.AT_ATTACH:
            return sites == []
        if not sites:
            if fault == "arguments retyped":
                return subject.endswith(TAKE_ANY_ARGUMENT)
            return subject.endswith({"removed": MAY_VANISH, "retyped": ANY_TYPE}.get(fault, ()))
        # An object of a new class lacks several fields, and a fallback may be missing as well.
        if fault.endswith("retyped") or "+" in subject or subject == "Request.prefill_stats":
            return len(sites) == len(set(sites)) <= MOST_FIELDS_OF_AN_OBJECT
        return len(sites) == 1

    none_of((run, run["warnings"]) for run, _ in faulty if not as_promised(run))
    log = drift.log
    assert all(f"WARNING [vllm-tracing] {line}" in log for r, _ in faulty for line in r["warnings"])


def test_no_state_is_left(drift, faulty):
    none_of((run, run["left"]) for run, _ in faulty if run["left"] and not unheard_crash(run))
    assert set(drift.results["left"]) == {0}


def test_info_names_a_hook_that_cannot_attach(faulty):
    runs = [run for run, _ in faulty if run["needed"] and run["fault"] in hook_faults.AT_ATTACH]
    assert runs
    none_of(
        (run, run["info"])
        for run in runs
        if not any(
            f"{run['subject'].rpartition('.')[2].rpartition(':')[2]} cannot attach" in line
            for line in run["info"]
        )
    )


def test_every_attached_hook_is_a_wrapt_function_wrapper(drift):
    results = drift.results["wrapts"]
    assert results.keys() >= {hook_faults.label(hook) for hook in HOOKS if hook.needed}
    assert [name for name, is_wrapts in results.items() if not is_wrapts] == []


def test_vllms_own_exceptions_pass_through_every_hook(drift):
    results = drift.results["passed_through"]
    assert results.keys() >= {hook_faults.label(hook) for hook in HOOKS if hook.needed}
    assert results == dict.fromkeys(results, [kind.__name__ for kind in passing_through.KINDS])
