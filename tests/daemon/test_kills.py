"""Tests a real daemon that is killed, or whose writes fail, under load."""

import resource

from tests.load import CONFIG, Load
from tests.rig import eventually, payloads


def test_kills_under_load_lose_nothing_confirmed_and_tear_no_frame(serve):
    daemon = serve(**CONFIG)
    load = Load(daemon)
    for _ in range(6):
        with load.running():
            load.await_confirms(1000)
        daemon.start()
    load.check()


def test_after_a_failed_write_clients_are_told_and_all_goes_on_from_the_store(serve):
    daemon = serve(subscriber={"MaxInFlight": 10})
    publisher, worker = daemon.connect(), daemon.connect().subscribe()
    publisher.publish("before")
    worker.take()
    limits = resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (100_000, limits[1]))
    assert publisher.publish("x" * 200_000)["error"]["code"] == "unavailable"
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, limits)
    eventually(lambda: publisher.publish("after")["ok"])
    assert payloads(worker.drain()) == ["before", "after"]
    assert daemon.restart().counts()["acked"] == 2
