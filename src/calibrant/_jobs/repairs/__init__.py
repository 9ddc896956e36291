"""Fitting maps to files, applying them, and suggesting them."""
