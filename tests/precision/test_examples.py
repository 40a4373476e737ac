import math
import runpy
from pathlib import Path

import pytest

from halfstep import HalfstepWarning

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_converted_loop_learns(capsys):
    assert runpy.run_path(EXAMPLES / "convert_a_loop.py")["result"].loss < 0.1
    assert "0 of 9 layers differ" in capsys.readouterr().out


def test_the_planted_overflow_defeats_amp_and_is_repaired():
    with pytest.warns(HalfstepWarning) as warnings:
        losses = runpy.run_path(EXAMPLES / "repair_an_overflow.py")["losses"]
    assert str(warnings[0].message).startswith('forward overflow: layer "hot"')
    assert math.isnan(losses["torch.amp"])
    assert losses["fp32"] < 0.3
    assert losses["fp16"] == pytest.approx(losses["fp32"], rel=0.02)
