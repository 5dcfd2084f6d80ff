"""Judges `vllm-tracing capacity` against live servers, and times it on an hour of traffic."""
