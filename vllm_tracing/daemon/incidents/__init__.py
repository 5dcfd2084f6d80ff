"""An engine's starts, freezes and crashes. Each gets a trace of its own."""
