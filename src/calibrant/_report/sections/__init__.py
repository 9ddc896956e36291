"""What the views show: a result as a list of sections, in words and tables."""
