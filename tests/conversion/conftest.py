import pytest

from sharedmem import _convert


@pytest.fixture(params=_convert.paths())
def each_path(request):
    """Runs a test with each set of conversion kernels that this processor has."""
    _convert.use_path(request.param)
    yield
    _convert.use_path(_convert.paths()[0])
