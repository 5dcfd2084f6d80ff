"""Encodes spans and metrics, and delivers them. It knows nothing of journeys."""
