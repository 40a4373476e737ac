"""A graph written as an ONNX file that carries its own types."""
