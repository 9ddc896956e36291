"""Checks on a finished analysis, each with its sentence: the warnings that a result carries, and the gates."""
