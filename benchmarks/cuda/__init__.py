"""`make gpu-check`: the CUDA tests, then Halfstep against PyTorch on three detectors."""
