"""Readers for the files that users have: scores, data, tables and saved models."""
