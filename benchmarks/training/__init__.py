"""Training on a CPU, against PyTorch's FP32."""
