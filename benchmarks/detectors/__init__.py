"""Detectors trained on BCCD against the clock."""
