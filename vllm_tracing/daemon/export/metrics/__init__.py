"""Finished requests and steps as metrics."""
