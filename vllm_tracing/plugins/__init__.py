"""Third-party exporters, samplers and span processors, which run in the export process."""
