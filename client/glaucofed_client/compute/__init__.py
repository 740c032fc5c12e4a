"""Device selection, numeric precision and the forward pass."""
