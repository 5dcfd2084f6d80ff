"""Finished requests and engine events as spans."""
