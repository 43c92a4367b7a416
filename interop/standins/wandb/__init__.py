"""A strict local stand-in for the Weights & Biases server."""
