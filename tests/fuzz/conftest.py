import pytest
from runner import Runner


@pytest.fixture(scope="session")
def runner():
    with Runner() as running:
        yield running
