"""Flower Grids that run the ClientApp of every site without a deployment."""
