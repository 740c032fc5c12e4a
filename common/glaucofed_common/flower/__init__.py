"""The only package that uses the private API of Flower, whose version is pinned for this reason."""
