"""Trace files in, requests out, and the questions that the tools ask of them."""
