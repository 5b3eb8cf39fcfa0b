"""A publisher at full speed has its records written ahead and kept apart, which the mixed load seldom has."""

import os
import signal
from contextlib import closing, suppress
from random import Random
from threading import Timer

import pytest

from tests.rig import Daemon
from tests.storage.test_failing_sync import disk  # noqa: F401

ROUNDS = int(os.environ.get("PPMQ_BUSY_ROUNDS", "4"))
BATCH = 50
TOPICS = [{"Name": "t", "Subscribers": "s"}, {"Name": "keyed", "Subscribers": "s", "Dedupe": True}]


def frame(number):
    """Make a batch for either topic in turn. Each key comes twice, in batches that are far apart."""
    numbers = range(number // 2 * BATCH, (number // 2 + 1) * BATCH)
    if number % 2:
        messages = [{"Key": str(n % 1000 + n // 2000 * 1000), "Payload": f"{n:0100}"} for n in numbers]
    else:
        messages = [{"Payload": f"{n:0100}"} for n in numbers]
    return {"topic": TOPICS[number % 2]["Name"], "messages": messages, "receipt": str(number)}


@pytest.mark.parametrize("fault", ["kill", "power cut"])
def test_what_was_confirmed_outlives_a_fault_at_any_moment_and_is_stored_once(request, fault):
    power = request.getfixturevalue("disk") if fault == "power cut" else None
    data_path = {"DataPath": str(power.folder / "data"), "MinFreeBytes": 0} if power else {}
    chance, sent = Random(1), 0
    config = {"Subscribers": [{"Name": "s", "BatchSize": 1000}], "Topics": TOPICS, **data_path}
    with closing(Daemon(**config)) as daemon:
        for _ in range(ROUNDS):
            peer = daemon.start().connect()
            strike = Timer(
                chance.uniform(0.05, 0.3), lambda: power.cut_power(daemon) if power else daemon.stop()
            )
            strike.start()
            with suppress(OSError):
                while reply := peer.ask(**frame(sent)):
                    assert reply["offsets"][0] == sent // 2 * BATCH + 1
                    sent += 1
            strike.join()
        assert daemon.run("verify").returncode == 0
        daemon.start().connect().ok(**frame(sent))
        plain, keyed = (
            [m for n in range(first, sent + 1, 2) for m in frame(n)["messages"]] for first in (0, 1)
        )
        latest = {message["Key"]: message["Payload"] for message in keyed}
        assert [m["Payload"] for m in daemon.connect().subscribe().drain()] == [m["Payload"] for m in plain]
        assert [(m["Key"], m["Payload"]) for m in daemon.connect().subscribe("keyed").drain()] == [
            *latest.items()
        ]
        assert (daemon.stop(signal.SIGTERM), "Traceback" in daemon.log()) == (0, False)
