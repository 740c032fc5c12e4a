"""Estimates with confidence intervals, calibration, and disclosure control for the aggregates that sites send."""
