"""Readers of held-out and training data."""
