"""Checks that have an xtask command of their own."""
