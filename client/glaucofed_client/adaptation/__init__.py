"""Evaluate a model file on the patients of one site, and fine-tune it on them."""
