import pytest
from freezegun import freeze_time

from tests.engine.harness import EngineHarness, one_queue
from tests.servers import STORES, new_store


@pytest.fixture(params=STORES)
def store(request, tmp_path):
    with new_store(request.param, tmp_path) as opened:
        yield opened


@pytest.fixture
def clock():
    """`clock.tick(seconds)` moves the time of the `harness` fixture."""
    with freeze_time("2030-01-01") as frozen:
        yield frozen


@pytest.fixture
def harness(store, clock):
    """Starts an engine with a topic `t` and a subscriber `s`. Keywords are the topic's options."""

    def start(subscriber=None, settings=None, **topic):
        return EngineHarness(one_queue(topic, subscriber, **(settings or {})), store)

    return start
