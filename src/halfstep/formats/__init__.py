"""Model files to and from a `Definition` and its `Weights`."""
