"""Equivalent implementations of backbone layers that are faster on a CPU."""
