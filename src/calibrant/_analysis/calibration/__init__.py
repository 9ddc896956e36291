"""Audits of calibration by bucket and by class, and losses after recalibration."""
