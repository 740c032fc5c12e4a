"""Errors, base models, file storage and the other definitions that every layer uses."""
