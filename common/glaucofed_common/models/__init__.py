"""The classifier, its initial weights, its flat weight array, and the model file with its card."""
