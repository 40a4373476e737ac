"""A graph as an `nn.Module`: the plain PyTorch form that defines each operation."""
