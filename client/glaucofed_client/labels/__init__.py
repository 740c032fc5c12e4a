"""Assign a label, a patient id and metadata to each file in a site's data directory."""
