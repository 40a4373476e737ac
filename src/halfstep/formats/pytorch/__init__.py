"""Any PyTorch module as a graph, through `torch.export`."""
