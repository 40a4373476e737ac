"""Native CPU and Triton kernels. They know tensors, not graphs."""
