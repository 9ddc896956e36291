"""The plots of a result."""
