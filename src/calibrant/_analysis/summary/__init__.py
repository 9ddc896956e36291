"""Summaries of scores, which take bounded memory and can be merged."""
