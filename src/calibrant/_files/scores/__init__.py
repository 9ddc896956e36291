"""Readers of the scores that other tools write."""
