"""The Flower ClientApp, its request handlers, and the site context that they use."""
