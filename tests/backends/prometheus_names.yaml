# For vmagent: of the resource, Prometheus' OTLP receiver keeps only these two labels.
- {source_labels: [service_name], target_label: job}
- {source_labels: [service_instance_id], target_label: instance}
- {action: labeldrop, regex: "(service|host|telemetry)_.*|vllm_(slo_limits|tracing_format|device_simulated)"}
