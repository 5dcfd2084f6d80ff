"""Judges `vllm-tracing whatif` by making each change on a live server."""
