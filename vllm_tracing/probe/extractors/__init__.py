"""vLLM's objects to plain values. All knowledge of its fields, and of their drift, is here."""
