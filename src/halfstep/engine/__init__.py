"""Inference: a network compiled for one device, prediction and evaluation."""
