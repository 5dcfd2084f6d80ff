# Alert rules for Prometheus or vmalert. docs/runbook.md says what to do about each.
# Prometheus names the service `job` and the replica `instance`; VictoriaMetrics names them
# `service_name` and `service_instance_id`. Each rule groups by both, so it works on either.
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
          summary: '{{ or $labels.service_instance_id $labels.instance }} of {{ or $labels.service_name $labels.job }} has stood still for {{ humanizeDuration $value }} ({{ $labels.vllm_freeze_of }}).'
          description: The span `vllm.engine.freeze` and the server's log name the batch and where the threads stand.

      - alert: VllmEngineCrashed
        expr: |
          sum by (job, service_name, instance, service_instance_id, gen_ai_request_model) (increase(vllm_engine_crashes_total[10m]))
            > 0
        labels: {severity: critical}
        annotations:
          summary: 'An engine of {{ or $labels.service_instance_id $labels.instance }} of {{ or $labels.service_name $labels.job }} died while serving {{ $labels.gen_ai_request_model }}.'
          description: The span `vllm.engine.crash` names the requests in the failing step. The server's log says where the last minutes were saved.

  # Shed and unauthorized requests come in floods, so shares leave them out of the whole.
  - name: vllm-requests
    rules:
      - alert: VllmRequestsFailing
        expr: |
          sum by (job, service_name, instance, service_instance_id, gen_ai_request_model) (increase(vllm_requests_total{vllm_outcome="engine_error"}[5m]))
            / sum by (job, service_name, instance, service_instance_id, gen_ai_request_model) (increase(vllm_requests_total{vllm_outcome!~"overloaded|unauthorized"}[5m]))
            > 0.01
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: '{{ or $labels.service_instance_id $labels.instance }} of {{ or $labels.service_name $labels.job }} fails {{ humanizePercentage $value }} of the requests for {{ $labels.gen_ai_request_model }}.'
          description: Look for traces with status ERROR. `error.type` names the fault.

      - alert: VllmNoProgress
        expr: |
          sum by (job, service_name, instance, service_instance_id) (vllm_tracing_journeys_open) > 0
            and
          sum by (job, service_name, instance, service_instance_id) (increase(vllm_requests_total{vllm_outcome="success"}[5m])) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: '{{ or $labels.service_instance_id $labels.instance }} of {{ or $labels.service_name $labels.job }} has {{ $value }} requests in flight and completes none.'
          description: Run `vllm-tracing status` beside it. It answers while the engine is frozen.

      - alert: VllmSheddingLoad
        expr: |
          sum by (job, service_name, instance, service_instance_id, gen_ai_request_model) (increase(vllm_requests_total{vllm_outcome="overloaded"}[5m]))
            / sum by (job, service_name, instance, service_instance_id, gen_ai_request_model) (increase(vllm_requests_total{vllm_outcome!="unauthorized"}[5m]))
            > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ or $labels.service_instance_id $labels.instance }} of {{ or $labels.service_name $labels.job }} sheds {{ humanizePercentage $value }} of the requests for {{ $labels.gen_ai_request_model }}.'
          description: The queue is at its configured limit, such as --max-num-queued-reqs. Add a replica, or see which tenant fills it.

      # Slow is over a limit of TRACE_VLLM_SLO. On a replica without one, it is over 2.5 s to the
      # first token or 100 ms a token, whichever more requests are.
      - record: replica:vllm_slow_requests:increase5m
        expr: |
          sum by (job, service_name, instance, service_instance_id) (increase(vllm_slo_requests_total{vllm_slo_missed!~"|failed"}[5m]))
            or
          0 * sum by (job, service_name, instance, service_instance_id) (increase(vllm_slo_requests_total[5m]))
            or
          max by (job, service_name, instance, service_instance_id) (
            sum by (job, service_name, instance, service_instance_id) (increase(gen_ai_server_time_to_first_token_seconds_bucket{le="+Inf"}[5m]))
              - ignoring (le) group_right ()
            sum by (job, service_name, instance, service_instance_id, le) (increase(gen_ai_server_time_to_first_token_seconds_bucket{le="2.5"}[5m]))
              or
            sum by (job, service_name, instance, service_instance_id) (increase(gen_ai_server_time_per_output_token_seconds_bucket{le="+Inf"}[5m]))
              - ignoring (le) group_right ()
            sum by (job, service_name, instance, service_instance_id, le) (increase(gen_ai_server_time_per_output_token_seconds_bucket{le="0.1"}[5m]))
          )

      - alert: VllmRequestsSlow
        expr: |
          (replica:vllm_slow_requests:increase5m > 3)
            / sum by (job, service_name, instance, service_instance_id) (increase(vllm_requests_total{vllm_outcome!~"overloaded|unauthorized"}[5m]))
            > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ humanizePercentage $value }} of the requests to {{ or $labels.service_instance_id $labels.instance }} of {{ or $labels.service_name $labels.job }} are slow.'
          description: Choose it on the dashboard, whose first row gives the cause, or run `vllm-tracing explain --live` beside it.

      # The engine's latencies stay good through this. A hold counts from 0.1 s, which a garbage
      # collection can reach, so the gaps must also be long enough for a reader to notice.
      - alert: VllmStreamsHeld
        expr: |
          sum by (job, service_name, instance, service_instance_id) (increase(vllm_stream_holds_total{vllm_stream_held_by="api_busy"}[5m]))
            / sum by (job, service_name, instance, service_instance_id) (increase(vllm_stream_longest_gap_seconds_bucket{le="+Inf"}[5m]))
            > 0.05
            and
          histogram_quantile(0.95, sum by (job, service_name, instance, service_instance_id, le) (increase(vllm_stream_longest_gap_seconds_bucket[5m]))) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'A busy API server holds up {{ humanizePercentage $value }} of the streams of {{ or $labels.service_instance_id $labels.instance }} of {{ or $labels.service_name $labels.job }}.'
          description: '`vllm.api.blocked.by` and `vllm.cause.text` on their traces say what blocked it. If it is load, raise --api-server-count.'

      # For each tenant, the figures of all the others together.
      - record: tenant:vllm_others_requests:increase5m
        expr: |
          sum by (job, service_name, gen_ai_request_model) (increase(vllm_cause_requests_total[5m]))
            - ignoring (vllm_tenant) group_right ()
          sum by (job, service_name, gen_ai_request_model, vllm_tenant) (increase(vllm_cause_requests_total[5m]))
      - record: tenant:vllm_others_time:increase5m
        expr: |
          sum by (job, service_name, gen_ai_request_model) (increase(vllm_cause_time_seconds_total[5m]))
            - ignoring (vllm_tenant) group_right ()
          sum by (job, service_name, gen_ai_request_model, vllm_tenant) (increase(vllm_cause_time_seconds_total[5m]))
      - record: tenant:vllm_others_delay:increase5m
        expr: |
          sum by (job, service_name, gen_ai_request_model) (increase(vllm_cause_time_seconds_total{vllm_cause_name=~"others_prefill|queue_.*"}[5m]))
            - ignoring (vllm_tenant) group_right ()
          sum by (job, service_name, gen_ai_request_model, vllm_tenant) (increase(vllm_cause_time_seconds_total{vllm_cause_name=~"others_prefill|queue_.*"}[5m]))

      # Some tenant always causes most of the delay, and much of it to itself. So the others must
      # also be losing over 60% of their time and 2 s a request.
      - alert: VllmTenantDelaysOthers
        expr: |
          sum by (job, service_name, gen_ai_request_model, vllm_tenant) (increase(vllm_delayed_others_time_seconds_total{vllm_tenant!="", vllm_tenant!="(other)"}[5m]))
            / ignoring (vllm_tenant) group_left ()
          sum by (job, service_name, gen_ai_request_model) (increase(vllm_delayed_others_time_seconds_total[5m]))
            > 2 / 3
            and tenant:vllm_others_delay:increase5m > 0.6 * tenant:vllm_others_time:increase5m
            and tenant:vllm_others_delay:increase5m > 2 * tenant:vllm_others_requests:increase5m
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'Tenant {{ $labels.vllm_tenant }} causes {{ humanizePercentage $value }} of the delay on {{ or $labels.service_name $labels.job }}, and the others lose most of their time.'
          description: Limit that tenant at the gateway, or give it a lower priority or its own replica.

  # The budget is the share of requests that may miss TRACE_VLLM_SLO. A burn rate of 1 spends it
  # exactly. The long window shows that it matters, and the short one that it still goes on.
  - name: vllm-slo
    rules:
      - record: vllm_slo:budget
        expr: vector(0.01)
      - record: service:vllm_slo_burn_rate:5m
        expr: |
          sum by (job, service_name) (increase(vllm_slo_requests_total{vllm_slo_missed!=""}[5m]))
            / sum by (job, service_name) (increase(vllm_slo_requests_total[5m])) / scalar(vllm_slo:budget)
      - record: service:vllm_slo_burn_rate:30m
        expr: |
          sum by (job, service_name) (increase(vllm_slo_requests_total{vllm_slo_missed!=""}[30m]))
            / sum by (job, service_name) (increase(vllm_slo_requests_total[30m])) / scalar(vllm_slo:budget)
      - record: service:vllm_slo_burn_rate:1h
        expr: |
          sum by (job, service_name) (increase(vllm_slo_requests_total{vllm_slo_missed!=""}[1h]))
            / sum by (job, service_name) (increase(vllm_slo_requests_total[1h])) / scalar(vllm_slo:budget)
      - record: service:vllm_slo_burn_rate:6h
        expr: |
          sum by (job, service_name) (increase(vllm_slo_requests_total{vllm_slo_missed!=""}[6h]))
            / sum by (job, service_name) (increase(vllm_slo_requests_total[6h])) / scalar(vllm_slo:budget)

      # 2% of 30 days' budget in an hour.
      - alert: VllmSloBurningFast
        expr: |
          service:vllm_slo_burn_rate:1h > 14.4 and service:vllm_slo_burn_rate:5m > 14.4
            and
          sum by (job, service_name) (increase(vllm_slo_requests_total{vllm_slo_missed!=""}[1h])) > 10
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: '{{ or $labels.service_name $labels.job }} spends its error budget {{ printf "%.0f" $value }} times too fast.'
          description: Run `vllm-tracing explain` on the Collector's files. It gives each limit's misses by cause, tenant and replica.

      # 5% of it in six hours.
      - alert: VllmSloBurningSlowly
        expr: |
          service:vllm_slo_burn_rate:6h > 6 and service:vllm_slo_burn_rate:30m > 6
            and
          sum by (job, service_name) (increase(vllm_slo_requests_total{vllm_slo_missed!=""}[6h])) > 10
            unless
          service:vllm_slo_burn_rate:1h > 14.4
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ or $labels.service_name $labels.job }} spends its error budget {{ printf "%.0f" $value }} times too fast.'
          description: Run `vllm-tracing explain` on the Collector's files. If the misses queue on every replica, `vllm-tracing capacity` says how many are needed.

  # Peers are the replicas of one service and model. It takes three to tell which is the odd one.
  - name: vllm-replicas
    rules:
      # For each standard batch that an engine has run often enough.
      - record: batch:vllm_steps:increase15m
        expr: increase(vllm_equal_work_steps_total[15m]) >= 20
      - record: batch:vllm_step_time:increase15m
        expr: increase(vllm_equal_work_time_seconds_total[15m]) and batch:vllm_steps:increase15m
      # What the same steps would have taken the median engine.
      - record: batch:vllm_peers_step_time:increase15m
        expr: |
          batch:vllm_steps:increase15m
            * on (job, service_name, gen_ai_request_model, vllm_equal_work_batch) group_left ()
          (
            quantile by (job, service_name, gen_ai_request_model, vllm_equal_work_batch) (0.5, batch:vllm_step_time:increase15m / batch:vllm_steps:increase15m)
              and
            count by (job, service_name, gen_ai_request_model, vllm_equal_work_batch) (batch:vllm_steps:increase15m) >= 3
          )

      - alert: VllmReplicaSlow
        expr: |
          sum by (job, service_name, instance, service_instance_id, gen_ai_request_model, vllm_engine_index) (batch:vllm_step_time:increase15m and batch:vllm_peers_step_time:increase15m)
            / (sum by (job, service_name, instance, service_instance_id, gen_ai_request_model, vllm_engine_index) (batch:vllm_peers_step_time:increase15m) > 10)
            > 1.15
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'Engine {{ $labels.vllm_engine_index }} of {{ or $labels.service_instance_id $labels.instance }} of {{ or $labels.service_name $labels.job }} takes {{ printf "%.2f" $value }} times as long as its peers for the same work.'
          description: It is not load. Drain it, and check its cards' clocks and temperature, its host's CPU, and its settings.

      # Requests carry their adapter's name, so the model comes from the steps. A replica that came
      # or went within the window would lower the median.
      - record: replica:vllm_tokens:increase15m
        expr: |
          group by (job, service_name, instance, service_instance_id, gen_ai_request_model) (batch:vllm_steps:increase15m)
            * on (job, service_name, instance, service_instance_id) group_left ()
          (
            sum by (job, service_name, instance, service_instance_id) (increase(vllm_tokens_input_total[15m]))
              + sum by (job, service_name, instance, service_instance_id) (increase(vllm_tokens_output_total[15m]))
            and on (job, service_name, instance, service_instance_id) vllm_tracing_up == 1
            and on (job, service_name, instance, service_instance_id) vllm_tracing_up offset 15m
          )

      # With few requests, chance alone makes such differences.
      - alert: VllmReplicaOverloaded
        expr: |
          replica:vllm_tokens:increase15m
            / on (job, service_name, gen_ai_request_model) group_left ()
          (
            quantile by (job, service_name, gen_ai_request_model) (0.5, replica:vllm_tokens:increase15m)
              and
            count by (job, service_name, gen_ai_request_model) (replica:vllm_tokens:increase15m) >= 3
          )
            > 1.3
            and on (job, service_name, instance, service_instance_id)
          sum by (job, service_name, instance, service_instance_id) (increase(vllm_requests_total{vllm_outcome="success"}[15m])) > 500
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ or $labels.service_instance_id $labels.instance }} of {{ or $labels.service_name $labels.job }} serves {{ printf "%.1f" $value }} times the tokens of its peers.'
          description: Check the router's weights and its sticky sessions. The dashboard's tenant row says whose traffic it is.

      # A server that is stopped says so in its last export. If the whole service is silent,
      # VllmTracingSilent says that once.
      - alert: VllmReplicaSilent
        expr: |
          max by (job, service_name, instance, service_instance_id) (last_over_time(vllm_tracing_up[30m])) == 1
            unless
          group by (job, service_name, instance, service_instance_id) (last_over_time(vllm_tracing_up[3m]))
            and on (job, service_name)
          group by (job, service_name) (last_over_time(vllm_tracing_up[3m]))
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: '{{ or $labels.service_instance_id $labels.instance }} of {{ or $labels.service_name $labels.job }} went silent without being stopped.'
          description: Its container was killed, its host is down, or it cannot reach the collector. This resolves after half an hour.

  - name: vllm-tracing
    rules:
      - alert: VllmTracingSilent
        expr: |
          group by (job, service_name) (last_over_time(vllm_tracing_journeys_open[1h]))
            unless
          group by (job, service_name) (last_over_time(vllm_tracing_journeys_open[5m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'No server of {{ or $labels.service_name $labels.job }} sends metrics any more.'
          description: The servers or the collector are down, so the other alerts cannot fire. This resolves after an hour.

      - alert: VllmTracingUnhealthy
        expr: |
          sum by (job, service_name, instance, service_instance_id) (increase(vllm_tracing_spans_dropped_total[10m])) > 0
            or
          sum by (job, service_name, instance, service_instance_id) (increase(vllm_tracing_records_dropped_total[10m])) > 0
            or
          sum by (job, service_name, instance, service_instance_id) (increase(vllm_tracing_guard_failures_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: 'Tracing drops data or hits faults on {{ or $labels.service_instance_id $labels.instance }} of {{ or $labels.service_name $labels.job }}.'
          description: Serving is not affected. The server's log and `vllm-tracing status` say why. After a vLLM upgrade, run `vllm-tracing-run --info`.
