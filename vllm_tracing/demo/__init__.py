"""A traced vLLM server on the simulated device, with staged traffic."""
