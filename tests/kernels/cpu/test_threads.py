import pytest

from halfstep.kernels.cpu.threads import on_all_threads


def test_results_come_in_order():
    assert on_all_threads(pow, range(50), [2] * 50) == [n * n for n in range(50)]


def test_the_first_error_reaches_the_caller():
    with pytest.raises(ValueError, match="'b'"):
        on_all_threads(int, ["1", "b", "3", "d"])
