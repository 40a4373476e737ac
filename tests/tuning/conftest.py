from tests.cli.conftest import cli
from tests.quantize.conftest import data, model, planted

__all__ = ["cli", "data", "model", "planted"]
