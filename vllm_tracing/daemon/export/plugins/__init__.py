"""Third-party exporters, samplers and span processors, each run on a thread of its own."""
