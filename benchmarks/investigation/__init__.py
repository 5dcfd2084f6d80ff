"""Whether `explain` and `compare` find what was staged on live servers."""
