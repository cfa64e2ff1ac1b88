import pytest
from warm_compiler import warm_compiler


@pytest.fixture(scope="module", autouse=True)
def warm():
    with warm_compiler():
        yield
