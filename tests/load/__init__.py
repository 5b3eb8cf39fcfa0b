"""Keeps a real daemon or cluster busy with every kind of work, through any fault, and checks what was seen.

Each kind has a file, with its clients and its own check.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.load.cursor import Cursor
from tests.load.frames import Frames
from tests.load.groups import Groups
from tests.load.keyed import Keyed
from tests.load.mqtt import MqttSession
from tests.load.target import PATIENCE_S, Target
from tests.load.tasks import Tasks
from tests.network_rig import EVERYONE
from tests.rig import unused_port

KINDS = (Frames, Keyed, Cursor, Groups, Tasks, MqttSession)


def config(kinds=KINDS):
    """Return the keys that a daemon's config needs for these kinds of work."""
    return {
        "Anonymous": {**EVERYONE, "Subscribers": "#"},
        "Subscribers": [{"Name": "s", "MaxInFlight": 200}, {"Name": Tasks.TOPIC["Name"]}],
        "Topics": [{"Subscribers": ["s"], **kind.TOPIC} for kind in kinds if kind.TOPIC],
    }


def single_config(kinds=KINDS):
    """Return the same for a daemon outside a cluster, whose rig gives it no MQTT listener."""
    return {**config(kinds), "Mqtt": {"Listen": f"127.0.0.1:{unused_port()}"}}


class Load:
    """`padding` lengthens the bulk of the messages, and each publisher rests for `pause_s` between frames."""

    def __init__(self, daemons, kinds=KINDS, padding=0, pause_s=0):
        self.target = Target(daemons, padding, pause_s)
        self.work = {}
        for kind in kinds:
            self.work[kind] = kind(self.target, self.work)
        self._futures = []

    @contextmanager
    def running(self):
        """Bring faults within the block. At its start and its end, the daemons must be running."""
        target, works = self.target, self.work.values()
        for work in works:
            work.set_up()
        with ThreadPoolExecutor(64) as pool:
            publishers = [pool.submit(loop) for work in works for loop in work.publishers()]
            self._futures = [*publishers, *(pool.submit(loop) for work in works for loop in work.readers())]
            try:
                self.goes_on()
                yield self
                target.finishing.set()
                self.wait_until(lambda: all(publisher.done() for publisher in publishers))
                self.await_arrivals()
                for work in works:
                    work.check()
            except Exception as error:
                for daemon in target.daemons:  # Their folders are gone by the time that anybody looks.
                    error.add_note("\n".join(["A daemon's log ends:", *daemon.log().splitlines()[-25:]]))
                raise
            finally:
                target.close()
                for work in works:
                    work.close()
        self._raise_failures()

    def goes_on(self, steps=1):
        """Wait until each kind of work has got further, all the way from its publisher to its reader."""
        for work, goal in [(work, work.steps + steps) for work in self.work.values()]:
            self.wait_until(lambda work=work, goal=goal: work.steps >= goal, f"{work.name} stands still")

    def wait_until(self, condition, complaint="the condition never held"):
        """Poll like `eventually`, but end as soon as a client has seen something wrong."""
        deadline_s = time.monotonic() + PATIENCE_S
        while self._raise_failures() or not condition():
            assert time.monotonic() < deadline_s, complaint
            time.sleep(0.005)

    def await_arrivals(self):
        """Wait until the readers have all that was published. The publishers have ended, or are refused."""
        for work in self.work.values():
            self.wait_until(work.is_drained, f"{work.name} is never drained")

    def summary(self):
        return ", ".join(work.summary() for work in self.work.values())

    def _raise_failures(self):
        for future in self._futures:
            if future.done():
                future.result()
