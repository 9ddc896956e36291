"""Fitting the scale, the slopes and the class biases of a `LogitMap`."""
