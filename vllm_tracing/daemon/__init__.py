"""The export process: its loop, sampling and what it answers to the commands."""
