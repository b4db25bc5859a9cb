import pytest

from tests.lab.lab import open_lab


@pytest.fixture
def lab():
    with open_lab() as lab:
        yield lab
