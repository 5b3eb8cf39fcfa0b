"""Brings faults on a cluster under the mixed load, which checks that nothing was lost."""

import signal
from contextlib import ExitStack, closing, contextmanager

from tests.cluster.rig import Cluster, Etcd
from tests.load import KINDS, Load, config
from tests.load.clients import PythonClients
from tests.rig import eventually
from tests.servers import server

_KINDS = (*KINDS, PythonClients)


class FaultRun:
    def __init__(self, cluster, etcd, database, load):
        self.cluster, self.etcd, self.database, self.load = cluster, etcd, database, load

    def kill_the_leader(self):
        self._replace_the_leader(signal.SIGKILL)

    def stop_the_leader(self):
        self._replace_the_leader(signal.SIGTERM)

    def kill_a_follower(self):
        leader = self.cluster.leader()
        next(node for node in self.cluster.nodes if node is not leader).restart()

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
        kill_a_follower,
        freeze_the_leader,
        restart_the_database,
        lose_a_member_of_etcd_and_then_the_quorum,
    )

    def goes_on(self):
        """Wait until all nodes serve, and each kind of work has got further."""
        nodes = self.cluster.nodes
        eventually(lambda: all(node.is_healthy() and node.gauge("nodes") == len(nodes) for node in nodes))
        self.load.goes_on(10)

    def _replace_the_leader(self, how):
        (old := self.cluster.leader()).stop(how)
        self.cluster.leader(but=old)
        old.start()


@contextmanager
def fault_run(store="postgresql"):
    """Run three nodes and three members of etcd under the load. In the end, check it and the store."""
    with ExitStack() as held:
        etcd, database = held.enter_context(closing(Etcd(3))).start(), server(store)
        cluster = held.enter_context(
            closing(Cluster(etcd, database.url(), {"Lease": "2s"}, **config(_KINDS)))
        )
        nodes = cluster.form("abc")
        with Load(nodes, _KINDS, pause_s=0.01).running() as load:
            yield FaultRun(cluster, etcd, database, load)
        for node in nodes:
            assert node.stop(signal.SIGTERM) == 0
        verified = nodes[0].run("verify")
        assert verified.returncode == 0, verified
