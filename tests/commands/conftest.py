from tests.quantize.conftest import cli, data, model

__all__ = ["cli", "data", "model"]
