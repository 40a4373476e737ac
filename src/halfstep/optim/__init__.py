"""Optimiser updates in 16 bits."""
