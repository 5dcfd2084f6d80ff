"""The Grafana dashboard, alert rules and a stack to try them in. See docs/deploy.md."""
