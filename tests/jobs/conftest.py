import pytest

from tests.support.queue import Bench


@pytest.fixture
def bench(database):
    return Bench(database)
