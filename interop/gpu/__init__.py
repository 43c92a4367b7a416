"""Checks of the GPU back end that need no GPU."""
