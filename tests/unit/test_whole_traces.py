"""Whole traces, written out to be read. `pytest --inline-snapshot=review` shows a change."""

import textwrap

from inline_snapshot import snapshot

from tests.unit.scenario import START, Script
from vllm_tracing.schema import records as r


def written_out(world, request):
    """Each span, event and link of one trace. Times are milliseconds, and ids are left out."""

    def facts(attributes):
        known = {k: round(v, 3) if type(v) is float else v for k, v in attributes.items()}
        return [f"{name}={value}" for name, value in known.items() if value is not None]

    def ms(time):
        return round((time - START) / 1e6)

    lines, depths = [], {"": 0}
    for span in world.spans:
        if span.trace_id == request.join_key[r.TRACE_ID]:
            indent = "  " * depths[span.parent_id]
            depths[span.span_id] = depths[span.parent_id] + 1
            failed = " ERROR" if span.failed else ""
            lines.append(f"{indent}{span.name} {ms(span.start_ns)}..{ms(span.end_ns)}{failed}")
            lines += [f"{indent}| {fact}" for fact in facts(span.attributes)]
            lines += [f"{indent}| link to request {int(link.span_id, 16)}" for link in span.links]
            lines += [f"{indent}| {event.name} at {ms(event.time_ns)}" for event in span.events]
    return "".join(textwrap.fill(line, 96, subsequent_indent="|   ") + "\n" for line in lines)


def test_an_ordinary_request():
    script = Script()
    request = script.streaming(tokens=3, prompt=900)
    script.finish(request)
    assert written_out(script.world(), request) == snapshot("""\
llm_request -2..31
| gen_ai.request.id=request-1
| gen_ai.operation.name=text_completion
| gen_ai.provider.name=vllm
| gen_ai.request.model=model
| vllm.outcome=success
| gen_ai.usage.input_tokens=900
| gen_ai.usage.output_tokens=3
| gen_ai.usage.cache_read.input_tokens=0
| gen_ai.request.temperature=1.0
| gen_ai.request.top_p=1.0
| gen_ai.request.max_tokens=99
| gen_ai.request.choice.count=1
| gen_ai.response.id=request-1
| gen_ai.response.model=model
| gen_ai.response.finish_reasons=['length']
| http.route=/v1/completions
| http.response.status_code=200
| gen_ai.latency.e2e=0.032
| gen_ai.latency.time_to_first_token=0.012
| vllm.time_per_output_token=0.01
| gen_ai.latency.time_in_queue=0.0
| gen_ai.latency.time_in_model_prefill=0.01
| gen_ai.latency.time_in_model_decode=0.02
| gen_ai.latency.time_in_model_inference=0.03
| gen_ai.request.n=1
| gen_ai.usage.prompt_tokens=900
| gen_ai.usage.completion_tokens=3
| vllm.cause.name=own_decode
| vllm.slowdown=1.0
| vllm.cause.ttft_name=own_prefill
| vllm.delayed_others.time=0.0
| vllm.device.time=0.03
| vllm.cause.time.preprocess=0.002
| vllm.cause.time.own_prefill=0.01
| vllm.cause.time.own_decode=0.02
| vllm.cause.time.respond=0.001
| vllm.cause.ttft.preprocess=0.002
| vllm.cause.ttft.own_prefill=0.01
| vllm.time.preprocess=0.002
| vllm.time.prefill=0.01
| vllm.time.decode=0.02
| vllm.time.respond=0.001
| a=b
| api.ARRIVED at -2
| api.HANDOFF_TO_CORE at 0
| api.FIRST_RESPONSE_FROM_CORE at 10
| api.DEPARTED at 31
  llm_core 0..30
  | vllm.engine.index=0
  | vllm.request.id=request-1
  | vllm.preemption.count=0
  | vllm.preemption.recomputed_tokens=0
  | vllm.cache.local_tokens=0
  | vllm.cache.external_tokens=0
  | vllm.stall.longest_gap=0.01
  | journey.QUEUED at 0
  | journey.SCHEDULED at 0
  | journey.FIRST_TOKEN at 10
  | journey.FINISHED at 30
    vllm.queue 0..0
    | vllm.wait.reason=unknown
    vllm.prefill 0..10
    vllm.decode 10..30
""")


def test_a_stream_that_a_long_prompt_stalled():
    script = Script(max_num_batched_tokens=2048, enable_chunked_prefill=True)
    victim, culprit = script.streaming(tokens=20), script.arrive(prompt=4000, tenant="search")
    for _ in range(2):
        script.step([victim], {culprit: 2000}, ms=210)
    script.finish(victim, culprit)
    assert written_out(script.world(), victim) == snapshot("""\
llm_request -2..621
| gen_ai.request.id=request-1
| gen_ai.operation.name=text_completion
| gen_ai.provider.name=vllm
| gen_ai.request.model=model
| vllm.outcome=success
| gen_ai.usage.input_tokens=10
| gen_ai.usage.output_tokens=22
| gen_ai.usage.cache_read.input_tokens=0
| gen_ai.request.temperature=1.0
| gen_ai.request.top_p=1.0
| gen_ai.request.max_tokens=99
| gen_ai.request.choice.count=1
| gen_ai.response.id=request-1
| gen_ai.response.model=model
| gen_ai.response.finish_reasons=['length']
| http.route=/v1/completions
| http.response.status_code=200
| gen_ai.latency.e2e=0.622
| gen_ai.latency.time_to_first_token=0.012
| vllm.time_per_output_token=0.029
| gen_ai.latency.time_in_queue=0.0
| gen_ai.latency.time_in_model_prefill=0.01
| gen_ai.latency.time_in_model_decode=0.61
| gen_ai.latency.time_in_model_inference=0.62
| gen_ai.request.n=1
| gen_ai.usage.prompt_tokens=10
| gen_ai.usage.completion_tokens=22
| vllm.cause.name=others_prefill
| vllm.slowdown=2.794
| vllm.cause.ttft_name=own_prefill
| vllm.cause.text=It lost 400 ms (64%) in steps shared with other requests' prefill. Request
|   request-2 of tenant search caused all of that with 4,000 prompt tokens. Its longest gap
|   between tokens was 210 ms.
| vllm.cause.unusual=True
| vllm.cause.advice=--long-prefill-token-threshold 256 cuts a long prompt into short steps with
|   room for others, and delays its first token.
| vllm.cause.advice_for=long_prompt
| vllm.delayed_others.time=0.0
| vllm.device.time=0.2
| vllm.culprit.time=0.4
| vllm.culprit.cause=others_prefill
| vllm.culprit.span_id=0000000000000002
| vllm.culprit.request_id=request-2
| vllm.culprit.tenant=search
| vllm.culprit.prefill_tokens=4000
| vllm.cause.time.preprocess=0.002
| vllm.cause.time.own_prefill=0.01
| vllm.cause.time.others_prefill=0.4
| vllm.cause.time.own_decode=0.21
| vllm.cause.time.respond=0.001
| vllm.cause.ttft.preprocess=0.002
| vllm.cause.ttft.own_prefill=0.01
| vllm.time.preprocess=0.002
| vllm.time.prefill=0.01
| vllm.time.decode=0.61
| vllm.time.respond=0.001
| a=b
| link to request 2
| api.ARRIVED at -2
| api.HANDOFF_TO_CORE at 0
| api.FIRST_RESPONSE_FROM_CORE at 10
| api.DEPARTED at 621
  llm_core 0..620
  | vllm.engine.index=0
  | vllm.request.id=request-1
  | vllm.preemption.count=0
  | vllm.preemption.recomputed_tokens=0
  | vllm.cache.local_tokens=0
  | vllm.cache.external_tokens=0
  | vllm.stall.longest_gap=0.21
  | journey.QUEUED at 0
  | journey.SCHEDULED at 0
  | journey.FIRST_TOKEN at 10
  | journey.FINISHED at 620
    vllm.queue 0..0
    | vllm.wait.reason=unknown
    vllm.prefill 0..10
    vllm.decode 10..620
""")


def test_a_preempted_request_whose_client_hung_up():
    script = Script()
    other, request = script.streaming(tokens=10), script.streaming(tokens=2, prompt=100)
    script.preempt(request)
    for _ in range(3):
        script.step([other], reason="kv_cache")
    script.api_ends(request, "client_disconnect")
    script.core_ends(request, "core_abort")
    assert written_out(script.world(), request) == snapshot("""\
llm_request 98..151
| gen_ai.request.id=request-2
| gen_ai.operation.name=text_completion
| gen_ai.provider.name=vllm
| gen_ai.request.model=model
| vllm.outcome=client_disconnect
| gen_ai.usage.input_tokens=100
| gen_ai.usage.output_tokens=2
| gen_ai.usage.cache_read.input_tokens=0
| gen_ai.request.temperature=1.0
| gen_ai.request.top_p=1.0
| gen_ai.request.max_tokens=99
| gen_ai.request.choice.count=1
| gen_ai.response.id=request-2
| gen_ai.response.model=model
| gen_ai.response.finish_reasons=['abort']
| http.route=/v1/completions
| http.response.status_code=200
| gen_ai.latency.e2e=0.052
| gen_ai.latency.time_to_first_token=0.012
| vllm.time_per_output_token=0.04
| gen_ai.latency.time_in_queue=0.0
| gen_ai.latency.time_in_model_prefill=0.01
| gen_ai.latency.time_in_model_decode=0.04
| gen_ai.latency.time_in_model_inference=0.05
| gen_ai.request.n=1
| gen_ai.usage.prompt_tokens=100
| gen_ai.usage.completion_tokens=2
| vllm.cause.name=queue_kv_cache
| vllm.slowdown=2.304
| vllm.cause.ttft_name=own_prefill
| vllm.cause.text=It waited 30 ms (57%) because the KV cache was full. Request request-1 caused
|   all of that by holding KV blocks. It was preempted once.
| vllm.cause.advice=A higher --gpu-memory-utilization or --kv-cache-dtype fp8 gives the KV cache
|   more room. A lower --max-num-seqs queues requests instead of preempting them.
| vllm.cause.advice_for=preempted
| vllm.delayed_others.time=0.0
| vllm.device.time=0.015
| vllm.culprit.time=0.03
| vllm.culprit.cause=queue_kv_cache
| vllm.culprit.span_id=0000000000000001
| vllm.culprit.request_id=request-1
| vllm.cause.time.preprocess=0.002
| vllm.cause.time.own_prefill=0.01
| vllm.cause.time.own_decode=0.01
| vllm.cause.time.queue_kv_cache=0.03
| vllm.cause.time.respond=0.001
| vllm.cause.ttft.preprocess=0.002
| vllm.cause.ttft.own_prefill=0.01
| vllm.time.preprocess=0.002
| vllm.time.prefill=0.01
| vllm.time.decode=0.01
| vllm.time.preempted=0.03
| vllm.time.respond=0.001
| a=b
| link to request 1
| api.ARRIVED at 98
| api.HANDOFF_TO_CORE at 100
| api.FIRST_RESPONSE_FROM_CORE at 110
| api.ABORTED at 151
  llm_core 100..150
  | vllm.engine.index=0
  | vllm.request.id=request-2
  | vllm.abort.reason=client_disconnect
  | vllm.preemption.count=1
  | vllm.preemption.recomputed_tokens=0
  | vllm.cache.local_tokens=0
  | vllm.cache.external_tokens=0
  | vllm.stall.longest_gap=0.01
  | journey.QUEUED at 100
  | journey.SCHEDULED at 100
  | journey.FIRST_TOKEN at 110
  | journey.PREEMPTED at 120
  | journey.FINISHED at 150
    vllm.queue 100..100
    | vllm.wait.reason=unknown
    vllm.prefill 100..110
    vllm.decode 110..120
    vllm.preempted 120..150
    | vllm.wait.reason=kv_cache
""")
