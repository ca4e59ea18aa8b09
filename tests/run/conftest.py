import pytest

from tests.support.helpers import get_train_state, make_trainer


@pytest.fixture(scope="session")
def state():
    """The initial training state of the tiny model."""
    return get_train_state(make_trainer())
