"""Recalibration: groups with a certificate for models of whole outcomes, and maps of logits for conditional models.

To flatten is to make probabilities more nearly equal, as a group does for its outcomes and a slope under 1 does too.
A group's level is the log-probability of each of its outcomes. A position is one row of logits.
"""
