"""The stored records of a run: its directory layout, manifest, summary and costs."""
