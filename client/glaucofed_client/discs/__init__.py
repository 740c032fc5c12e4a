"""Optic disc localization."""
