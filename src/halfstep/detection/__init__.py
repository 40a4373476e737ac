"""Boxes: decoding, suppression, training deltas, scores and drawing."""
