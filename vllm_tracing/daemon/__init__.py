"""The export process: its loop, sampling, the recorder, and its answers to the commands."""
