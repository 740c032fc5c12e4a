"""The public Python API. Each function imports its implementation when called, because torch is slow to import."""
