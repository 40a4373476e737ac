"""Darknet's random changes to training images."""
