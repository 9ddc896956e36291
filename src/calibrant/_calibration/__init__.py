"""Recalibration: groups with a certificate for models of whole outcomes, and maps of logits for conditional models."""
