"""The study settings, which are sent to sites, and the machine settings, which stay local."""
