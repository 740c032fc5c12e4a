"""Image decoding, file discovery, geometry and tensor transforms."""
