"""The `check` command: audit a data directory before training. No result leaves the machine."""
