"""The client process of a site in a deployed federation."""
