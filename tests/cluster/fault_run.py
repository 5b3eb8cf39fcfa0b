"""Injects faults during continuous publishing and consuming, and checks that nothing was lost."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from itertools import count
from threading import Event

import ppmq
from tests.cluster.rig import Cluster, Etcd
from tests.rig import eventually
from tests.servers import server

_PATIENCE_S = 60
_LAST = "last"


class FaultRun:
    def __init__(self, cluster, etcd, database):
        self.cluster, self.etcd, self.database = cluster, etcd, database
        self.confirmed = {}  # This maps each payload to its offset.
        self.received = {}  # This maps each offset to its payload.
        self._counts = dict.fromkeys(("keyed", "plain"), 0)
        self._epochs = set()
        self._stop = Event()
        self._work = []

    def kill_the_leader(self):
        self._replace_the_leader(signal.SIGKILL)

    def stop_the_leader(self):
        self._replace_the_leader(signal.SIGTERM)

    def freeze_the_leader(self):
        (frozen := self.cluster.leader()).freeze()
        self.cluster.leader(but=frozen)
        frozen.thaw()

    def restart_the_database(self):
        self.database.stop()
        try:
            eventually(lambda: not any(node.is_healthy() for node in self.cluster.nodes))
        finally:
            self.database.start()

    def lose_a_member_of_etcd_and_then_the_quorum(self):
        self.etcd.kill(0)
        self.stop_the_leader()
        self.goes_on()
        self.etcd.kill(1)
        eventually(lambda: all(node.gauge("etcd_up") == 0 for node in self.cluster.nodes))
        self.goes_on()
        self.etcd.start()

    FAULTS = (
        kill_the_leader,
        freeze_the_leader,
        restart_the_database,
        lose_a_member_of_etcd_and_then_the_quorum,
    )

    def goes_on(self):
        """Wait until all nodes serve, and each publisher and the consumer have got further."""
        nodes = self.cluster.nodes
        eventually(lambda: all(node.is_healthy() and node.gauge("nodes") == len(nodes) for node in nodes))
        before = self._progress()
        eventually(
            lambda: all(n > b + 10 for n, b in zip(self._progress(), before, strict=True)), _PATIENCE_S
        )

    @contextmanager
    def traffic(self):
        with ThreadPoolExecutor() as threads, ppmq.connect(self.cluster.addresses()) as mq:
            messages = mq.subscribe("t", "s")
            publishers = [threads.submit(self._publish, name) for name in self._counts]
            self._work = [*publishers, threads.submit(self._consume, messages)]
            try:
                self.goes_on()
                yield self
                self._stop.set()
                for publisher in publishers:
                    publisher.result(_PATIENCE_S)
                self.confirmed[_LAST] = mq.publish("t", _LAST).offset
                self._work[-1].result(_PATIENCE_S)
            finally:
                self._stop.set()
                messages.close()
        self._check_the_account()

    def _replace_the_leader(self, how):
        (old := self.cluster.leader()).stop(how)
        self.cluster.leader(but=old)
        old.start()

    def _progress(self):
        for work in self._work:
            assert not work.done(), work.result()
        return [*self._counts.values(), len(self.received)]

    def _publish(self, name):
        """The keyed one publishes its last message once more. The plain one relies on the client's resend."""
        addresses = [node.address if name == "keyed" else node.socket for node in self.cluster.nodes]
        with ppmq.connect(",".join(addresses[:: 1 if name == "keyed" else -1]), timeout=_PATIENCE_S) as mq:
            for number in count():
                for payload in (f"{name} {number}", f"{name} {max(0, number - 1)}")[: 1 + (name == "keyed")]:
                    reply = mq.publish(
                        "t", payload, **{"idempotency_key": payload} if name == "keyed" else {}
                    )
                    assert self.confirmed.setdefault(payload, reply.offset) == reply.offset, "it was doubled"
                    self._epochs.add(reply.epoch)
                self._counts[name] += 1
                if self._stop.is_set():
                    return

    def _consume(self, messages):
        for message in messages:
            assert self.received.setdefault(message.offset, message.payload) == message.payload
            message.ack()
            if message.payload == _LAST:
                return

    def _check_the_account(self):
        assert len(self._epochs) == 1
        assert sorted(self.confirmed.values()) == list(range(1, len(self.confirmed) + 1))
        assert self.received == {offset: payload for payload, offset in self.confirmed.items()}
        assert self.cluster.leader().counts()["enqueued"] == len(self.confirmed)


@contextmanager
def fault_run(store="postgresql"):
    """Run three nodes and three members of etcd under traffic, and check the messages at the end."""
    with ExitStack() as held:
        etcd, database = held.enter_context(closing(Etcd(3))).start(), server(store)
        topics = [{"Name": "t", "Subscribers": ["s"], "IdempotencyTTL": "1h"}]
        cluster = held.enter_context(closing(Cluster(etcd, database.url(), {"Lease": "2s"}, Topics=topics)))
        for name in "abc":
            cluster.add(name)
        yield held.enter_context(FaultRun(cluster, etcd, database).traffic())
