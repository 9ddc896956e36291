"""Readers of saved models, ARPA files and saved references."""
