"""Parity cases: tiny models, trained by a float64 loop over transformers' own code."""
