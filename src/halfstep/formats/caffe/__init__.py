"""Caffe, SSD-Caffe and NVCaffe: nets, solvers, weights and snapshots."""
