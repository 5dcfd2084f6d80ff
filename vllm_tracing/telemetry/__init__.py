"""Turns journeys into spans and metrics."""
