"""Runs as HTML pages and TensorBoard events, made from their logs alone."""
