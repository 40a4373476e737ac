"""Mixed precision for any `nn.Module`: plan, layers, loss scale, stepper, repair and audit."""
