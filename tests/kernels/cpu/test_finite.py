import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from halfstep.kernels.cpu.finite import surely_finite

pytestmark = pytest.mark.usefixtures("isa")


@given(st.lists(st.integers(1, 70) | st.integers(1, 90_000), min_size=1, max_size=6), st.data())
def test_one_bad_value_is_found_wherever_it_lies(sizes, data):
    tensors = [torch.full((size,), 3e38) for size in sizes]
    assert surely_finite(tensors)
    bad = data.draw(st.sampled_from(tensors))
    place = data.draw(st.sampled_from([0, -1]) | st.integers(0, len(bad) - 1))
    bad[place] = data.draw(st.sampled_from([torch.nan, torch.inf, -torch.inf]))
    assert not surely_finite(tensors)


def test_it_does_not_vouch_for_what_it_cannot_read():
    assert not surely_finite([torch.ones(8)[::2]])
    assert not surely_finite([torch.ones(8, dtype=torch.float16)])
