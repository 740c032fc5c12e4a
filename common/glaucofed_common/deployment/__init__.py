"""Definitions that the coordinator and the sites need before any study: kits, keys and HTTP conventions."""
