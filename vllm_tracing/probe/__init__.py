"""The probe: all that runs inside vLLM's own processes. It only takes notes."""
