"""The coordinator of a deployed federation: TLS server, site registry, SuperLink grid and status."""
