"""Synthetic sites for the demo, the tests and the benchmarks."""
