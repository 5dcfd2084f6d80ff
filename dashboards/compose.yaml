# A stack for one machine: `docker compose -f dashboards/compose.yaml up -d`, then
# http://localhost:3000. Nothing asks for a password, so every port is on loopback.
name: vllm-tracing

services:
  collector:
    image: otel/opentelemetry-collector:0.141.0
    command: [--config=/etc/collector.yaml]
    environment:
      LISTEN_ON: 0.0.0.0
      TRACES_DIR: /traces
      TRACES_URL: http://tempo:4318
      METRICS_URL: http://prometheus:9090/api/v1/otlp
    user: "0" # A new volume belongs to root.
    volumes: [./collector.yaml:/etc/collector.yaml:ro, traces:/traces]
    ports: [127.0.0.1:4317:4317, 127.0.0.1:4318:4318]
    depends_on: [tempo, prometheus]

  tempo:
    image: grafana/tempo:2.8.1
    command: [-config.file=/etc/tempo.yaml]
    volumes:
      - ./compose/tempo.yaml:/etc/tempo.yaml:ro
      - tempo:/var/tempo

  prometheus:
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/vllm-tracing/compose/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --web.enable-otlp-receiver
      - --enable-feature=exemplar-storage
    volumes:
      - ./compose/prometheus.yaml:/etc/vllm-tracing/compose/prometheus.yaml:ro
      - ./alerts.yaml:/etc/vllm-tracing/alerts.yaml:ro
      - prometheus:/prometheus
    ports: [127.0.0.1:9090:9090]

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Editor # Explore, where a trace opens, needs it
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/vllm-tracing.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
    volumes:
      - ./compose/grafana-datasources.yaml:/etc/grafana/provisioning/datasources/vllm.yaml:ro
      - ./compose/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/vllm.yaml:ro
      - ./vllm-tracing.json:/etc/dashboards/vllm-tracing.json:ro
    ports: [127.0.0.1:3000:3000]
    depends_on: [tempo, prometheus]

volumes:
  traces:
  tempo:
  prometheus:
