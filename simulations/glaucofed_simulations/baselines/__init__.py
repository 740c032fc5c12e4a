"""The arms that only a simulation can run, because they need the data or the models of several sites."""
