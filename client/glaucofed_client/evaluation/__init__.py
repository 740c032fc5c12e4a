"""The test predictions of a site, and the report that it builds from them."""
