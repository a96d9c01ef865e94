import pytest

from tests.multiworker import hosts
from tests.multiworker.forks import Forks


@pytest.fixture(scope="session")
def forks():
    made = Forks()
    yield made
    made.close()


@pytest.fixture
def network():
    with hosts.network(4) as made:
        yield made
