"""Views of a result. None of them computes a statistic."""
