# Alert rules for Prometheus or vmalert. The thresholds suit interactive chat: set your own.
# Prometheus names the service `job` and the process `instance`; VictoriaMetrics names them
# `service_name` and `service_instance_id`. Each rule groups by both, so it works on either.
# Shed and unauthorized requests come in floods, so shares and means leave them out of the whole.
groups:
  - name: vllm-engine
    interval: 15s
    rules:
      # The gauge is 0 until a freeze is 10 s old, and is then sent every few seconds. Looking back
      # a minute catches a freeze that ended between two evaluations.
      - alert: VllmEngineFrozen
        expr: |
          max by (job, service_name, instance, service_instance_id, gen_ai_request_model, vllm_freeze_of) (max_over_time(vllm_engine_frozen_seconds[1m]))
            > 0
        labels: {severity: critical}
        annotations:
          summary: 'A server of {{ or $labels.service_name $labels.job }} has stood still for {{ humanizeDuration $value }} ({{ $labels.vllm_freeze_of }}).'
          description: The span `vllm.engine.freeze` and the server's log name the batch and where the threads stand.

      - alert: VllmEngineCrashed
        expr: |
          sum by (job, service_name, instance, service_instance_id, gen_ai_request_model) (increase(vllm_engine_crashes_total[10m]))
            > 0
        labels: {severity: critical}
        annotations:
          summary: 'An engine of {{ or $labels.service_name $labels.job }} died while serving {{ $labels.gen_ai_request_model }}.'
          description: The span `vllm.engine.crash` names the requests in the failing step. The server's log says where the last minutes were saved.

  - name: vllm-requests
    rules:
      - alert: VllmRequestsFailing
        expr: |
          sum by (job, service_name, gen_ai_request_model) (increase(vllm_requests_total{vllm_outcome="engine_error"}[5m]))
            / sum by (job, service_name, gen_ai_request_model) (increase(vllm_requests_total{vllm_outcome!~"overloaded|unauthorized"}[5m]))
            > 0.01
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: '{{ or $labels.service_name $labels.job }} fails {{ humanizePercentage $value }} of the requests for {{ $labels.gen_ai_request_model }}.'
          description: Look for traces with status ERROR. `error.type` names the fault.

      - alert: VllmSheddingLoad
        expr: |
          sum by (job, service_name, gen_ai_request_model) (increase(vllm_requests_total{vllm_outcome="overloaded"}[5m]))
            / sum by (job, service_name, gen_ai_request_model) (increase(vllm_requests_total{vllm_outcome!="unauthorized"}[5m]))
            > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ or $labels.service_name $labels.job }} sheds {{ humanizePercentage $value }} of the requests for {{ $labels.gen_ai_request_model }}.'
          description: The queue is at its configured limit, such as --max-num-queued-reqs. Add a replica, or see which tenant fills it.

      - alert: VllmNoProgress
        expr: |
          sum by (job, service_name, instance, service_instance_id) (vllm_tracing_journeys_open) > 0
            and
          sum by (job, service_name, instance, service_instance_id) (increase(vllm_requests_total{vllm_outcome="success"}[5m])) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: 'A server of {{ or $labels.service_name $labels.job }} has {{ $value }} requests in flight and completes none.'
          description: Run `vllm-tracing status` beside it. It answers while the engine is frozen.

      - alert: VllmSlowFirstToken
        expr: |
          histogram_quantile(0.95, sum by (job, service_name, gen_ai_request_model, le) (increase(gen_ai_server_time_to_first_token_seconds_bucket[5m])))
            > 2.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ or $labels.service_name $labels.job }} takes {{ humanizeDuration $value }} to the first token (p95) for {{ $labels.gen_ai_request_model }}.'
          description: The dashboard's first row gives the cause.

      - alert: VllmSlowTokens
        expr: |
          histogram_quantile(0.95, sum by (job, service_name, gen_ai_request_model, le) (increase(gen_ai_server_time_per_output_token_seconds_bucket[5m])))
            > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ or $labels.service_name $labels.job }} takes {{ humanizeDuration $value }} a token (p95) for {{ $labels.gen_ai_request_model }}.'
          description: The dashboard's first row gives the cause.

      # The engine's latencies stay good through this. A hold counts from 0.1 s, which a garbage
      # collection can reach, so the gaps must also be long enough for a reader to notice.
      - alert: VllmStreamsHeld
        expr: |
          sum by (job, service_name, gen_ai_request_model) (increase(vllm_stream_holds_total{vllm_stream_held_by="api_busy"}[5m]))
            / sum by (job, service_name, gen_ai_request_model) (increase(vllm_stream_longest_gap_seconds_bucket{le="+Inf"}[5m]))
            > 0.05
            and
          histogram_quantile(0.95, sum by (job, service_name, gen_ai_request_model, le) (increase(vllm_stream_longest_gap_seconds_bucket[5m]))) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'A busy API server holds up {{ humanizePercentage $value }} of the streams of {{ or $labels.service_name $labels.job }}.'
          description: '`vllm.api.blocked.by` and `vllm.cause.text` on their traces say what blocked it. If it is load, raise --api-server-count.'

      - alert: VllmClientsHangingUp
        expr: |
          sum by (job, service_name, gen_ai_request_model) (increase(vllm_requests_total{vllm_outcome="client_disconnect"}[5m]))
            / sum by (job, service_name, gen_ai_request_model) (increase(vllm_requests_total{vllm_outcome!~"overloaded|unauthorized"}[5m]))
            > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ humanizePercentage $value }} of the clients of {{ or $labels.service_name $labels.job }} hang up on {{ $labels.gen_ai_request_model }}.'
          description: Their traces give the phase that they left in. Leaving while queued points to a timeout.

  - name: vllm-causes
    rules:
      - alert: VllmRequestsWaiting
        expr: |
          sum by (job, service_name, gen_ai_request_model, vllm_wait_reason) (increase(vllm_wait_time_seconds_total[5m]))
            / ignoring (vllm_wait_reason) group_left ()
          (sum by (job, service_name, gen_ai_request_model) (increase(vllm_requests_total{vllm_outcome!~"overloaded|unauthorized"}[5m])) > 0)
            > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'The mean request to {{ or $labels.service_name $labels.job }} waits {{ humanizeDuration $value }} for {{ $labels.vllm_wait_reason }}.'
          description: Raise the limit that the reason names, or add a replica.

      - alert: VllmPreemptionWaste
        expr: |
          sum by (job, service_name, gen_ai_request_model) (increase(vllm_tokens_recomputed_total[5m]))
            / (
              sum by (job, service_name, gen_ai_request_model) (increase(vllm_tokens_input_total[5m]))
                + sum by (job, service_name, gen_ai_request_model) (increase(vllm_tokens_output_total[5m]))
              > 0
            )
            > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ or $labels.service_name $labels.job }} computes {{ humanizePercentage $value }} of its tokens twice for {{ $labels.gen_ai_request_model }}.'
          description: The KV cache is too small. Raise --gpu-memory-utilization or lower --max-num-seqs.

      # On an ordinary busy server, requests lose 30 to 45% of their time in this way.
      - alert: VllmStreamsStalling
        expr: |
          sum by (job, service_name, gen_ai_request_model) (increase(vllm_cause_time_seconds_total{vllm_cause_name="others_prefill"}[5m]))
            / sum by (job, service_name, gen_ai_request_model) (increase(vllm_cause_time_seconds_total[5m]))
            > 0.6
            and
          sum by (job, service_name, gen_ai_request_model) (increase(vllm_cause_time_seconds_total{vllm_cause_name="others_prefill"}[5m]))
            > 2 * sum by (job, service_name, gen_ai_request_model) (increase(vllm_requests_total{vllm_outcome!~"overloaded|unauthorized"}[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests to {{ or $labels.service_name $labels.job }} lose {{ humanizePercentage $value }} of their time to other requests' prefill."
          description: Prompts take most of the device. The dashboard's tenant row says whose. Add a replica, or move long prompts to their own.

      # The causes that a healthy server hardly has, however busy it is.
      - alert: VllmTimeLost
        expr: |
          sum by (job, service_name, gen_ai_request_model, vllm_cause_name) (increase(vllm_cause_time_seconds_total{vllm_cause_name=~"cache_miss|api_blocked|slow_step_.*"}[5m]))
            / ignoring (vllm_cause_name) group_left ()
          sum by (job, service_name, gen_ai_request_model) (increase(vllm_cause_time_seconds_total[5m]))
            > 0.1
            and
          sum by (job, service_name, gen_ai_request_model, vllm_cause_name) (increase(vllm_cause_time_seconds_total{vllm_cause_name=~"cache_miss|api_blocked|slow_step_.*"}[5m]))
            > ignoring (vllm_cause_name) group_left ()
          0.5 * sum by (job, service_name, gen_ai_request_model) (increase(vllm_requests_total{vllm_outcome!~"overloaded|unauthorized"}[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'Requests to {{ or $labels.service_name $labels.job }} lose {{ humanizePercentage $value }} of their time to {{ $labels.vllm_cause_name }}.'
          description: Search the traces for that `vllm.cause.name`, or run `vllm-tracing explain --live` beside the server.

      # Unusual is measured against an engine's last few hundred requests. So this marks a change,
      # and resolves once the loss is steady, which the rules above are for.
      - alert: VllmUnusualLosses
        expr: |
          (sum by (job, service_name, gen_ai_request_model, vllm_cause_name) (increase(vllm_cause_unusual_requests_total[5m])) > 20)
            / ignoring (vllm_cause_name) group_left ()
          sum by (job, service_name, gen_ai_request_model) (increase(vllm_requests_total{vllm_outcome!~"overloaded|unauthorized"}[5m]))
            > 0.15
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: '{{ humanizePercentage $value }} of the requests to {{ or $labels.service_name $labels.job }} lose far more than usual to {{ $labels.vllm_cause_name }}.'
          description: Their traces have `vllm.cause.unusual`, and `vllm.cause.text` names the culprit if there is one.

      # Some tenant always causes most of the delay, and much of it to itself. So the rest, which is
      # all less this tenant, must also be losing over 60% of their time and 2 s a request.
      - alert: VllmTenantDelaysOthers
        expr: |
          sum by (job, service_name, gen_ai_request_model, vllm_tenant) (increase(vllm_delayed_others_time_seconds_total{vllm_tenant!="", vllm_tenant!="(other)"}[5m]))
            / ignoring (vllm_tenant) group_left ()
          sum by (job, service_name, gen_ai_request_model) (increase(vllm_delayed_others_time_seconds_total[5m]))
            > 2 / 3
            and
            (
              sum by (job, service_name, gen_ai_request_model) (increase(vllm_cause_time_seconds_total{vllm_cause_name=~"others_prefill|queue_.*"}[5m]))
                - ignoring (vllm_tenant) group_right ()
              sum by (job, service_name, gen_ai_request_model, vllm_tenant) (increase(vllm_cause_time_seconds_total{vllm_cause_name=~"others_prefill|queue_.*"}[5m]))
            )
            > 0.6 * (
              sum by (job, service_name, gen_ai_request_model) (increase(vllm_cause_time_seconds_total[5m]))
                - ignoring (vllm_tenant) group_right ()
              sum by (job, service_name, gen_ai_request_model, vllm_tenant) (increase(vllm_cause_time_seconds_total[5m]))
            )
            and
            (
              sum by (job, service_name, gen_ai_request_model) (increase(vllm_cause_time_seconds_total{vllm_cause_name=~"others_prefill|queue_.*"}[5m]))
                - ignoring (vllm_tenant) group_right ()
              sum by (job, service_name, gen_ai_request_model, vllm_tenant) (increase(vllm_cause_time_seconds_total{vllm_cause_name=~"others_prefill|queue_.*"}[5m]))
            )
            > 2 * (
              sum by (job, service_name, gen_ai_request_model) (increase(vllm_cause_requests_total[5m]))
                - ignoring (vllm_tenant) group_right ()
              sum by (job, service_name, gen_ai_request_model, vllm_tenant) (increase(vllm_cause_requests_total[5m]))
            )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'Tenant {{ $labels.vllm_tenant }} causes {{ humanizePercentage $value }} of the delay on {{ or $labels.service_name $labels.job }}, and the others lose most of their time.'
          description: Limit that tenant at the gateway, or give it a lower priority or its own replica.

  - name: vllm-tracing
    rules:
      - alert: VllmTracingDropsSpans
        expr: sum by (job, service_name, vllm_tracing_sink, vllm_tracing_drop_reason) (increase(vllm_tracing_spans_dropped_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: '{{ or $labels.service_name $labels.job }} drops spans ({{ $labels.vllm_tracing_sink }}: {{ $labels.vllm_tracing_drop_reason }}).'
          description: Serving is not affected. The server's log and `vllm-tracing status` say more.

      - alert: VllmTracingDropsRecords
        expr: sum by (job, service_name) (increase(vllm_tracing_records_dropped_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: 'The export process of {{ or $labels.service_name $labels.job }} was down or too slow.'
          description: Serving is not affected, but traces are partial and the metrics count too few.

      - alert: VllmTracingFaults
        expr: sum by (job, service_name) (increase(vllm_tracing_guard_failures_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: 'Tracing hits faults inside {{ or $labels.service_name $labels.job }}.'
          description: Serving is not affected. After a vLLM upgrade, run `vllm-tracing-run --info`.

      # By service, since a restarted server is a new instance. It resolves after an hour.
      - alert: VllmTracingSilent
        expr: |
          group by (job, service_name) (last_over_time(vllm_tracing_journeys_open[1h]))
            unless
          group by (job, service_name) (last_over_time(vllm_tracing_journeys_open[5m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'No server of {{ or $labels.service_name $labels.job }} sends metrics any more.'
          description: The servers or the collector are down, so the other alerts cannot fire.
