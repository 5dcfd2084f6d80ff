"""Opt-in capture of the messages in HTTP bodies, as those pass by."""
