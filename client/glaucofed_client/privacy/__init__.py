"""The site policy, secure aggregation and differential privacy."""
