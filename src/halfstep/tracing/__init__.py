"""Training without Python between layers: a module is traced once, and runs as native programs."""
