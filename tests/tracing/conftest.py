import pytest

from halfstep.kernels.native import library

_ISAS = library.supported_isas()


@pytest.fixture(params=dict.fromkeys(_ISAS[:1] + _ISAS[-1:]), scope="module")
def isa(request):
    """The narrowest and the widest vectors. The kernels' own tests cover each multiplier."""
    with library.using_isa(request.param):
        yield request.param
