"""The parts of benchmarks/accuracy.py: record a busy server, work out the truth, and score."""
