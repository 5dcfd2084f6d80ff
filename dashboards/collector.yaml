# The OpenTelemetry Collector, core or contrib: OTLP in; out to the stores, and to files.
#   TRACES_URL, METRICS_URL  base URLs of the stores; /v1/traces and /v1/metrics are added
#   TRACES_DIR               where the files for `vllm-tracing explain` and the other commands go
#   LISTEN_ON                the address to receive on; 0.0.0.0 in a container
# It keeps no state about a trace, so any number of replicas can share a load balancer, each
# with a directory of its own. Give the servers TRACE_VLLM_EXPORT_TIMELINE=true.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:LISTEN_ON:-127.0.0.1}:4317
      http:
        endpoint: ${env:LISTEN_ON:-127.0.0.1}:4318

processors:
  # Over the limit it refuses data, which the servers keep and send again.
  memory_limiter:
    check_interval: 1s
    limit_mib: 800
  # Lower the sizes if a store refuses large requests, as it may with content capture on.
  batch:
    timeout: 1s
    send_batch_size: 512
    send_batch_max_size: 1024
  # These are tables for the commands, and would be noise in a trace store.
  filter/tables:
    error_mode: ignore
    traces:
      span:
        - name == "vllm.request_log"
        - name == "vllm.engine.timeline"
        - name == "vllm.engine.step_model"
        - name == "vllm.tracing.coverage"

exporters:
  # Older parts are named traces-TIME.jsonl, and the oldest is deleted: 10 GB in all.
  file:
    path: ${env:TRACES_DIR:-.}/traces.jsonl
    rotation:
      max_megabytes: 256
      max_backups: 39
  otlphttp/traces:
    endpoint: ${env:TRACES_URL}
  otlphttp/metrics:
    endpoint: ${env:METRICS_URL}
    # Prometheus refuses a point that is older than its series' last.
    sending_queue:
      num_consumers: 1

service:
  telemetry:
    metrics:
      level: none
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter, filter/tables, batch]
      exporters: [otlphttp/traces]
    traces/files:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [file]
    # Not batched: a server already sends all its series in one request.
    metrics:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlphttp/metrics]
