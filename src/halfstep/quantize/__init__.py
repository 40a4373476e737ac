"""Calibration: from images to the ranges and factors that INT8 needs."""
