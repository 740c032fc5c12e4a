"""Preprocessing from a file to a disc-centred crop, the crop cache and the duplicate index."""
