"""One run: what the clients do and what goes wrong, step by step, all by the seed."""

from functools import partial

from ppmq.engine.queue.kept_jobs import RECLAIM_NS, RETURN_NS
from tests.simulation import buffers
from tests.simulation.admin import Operator
from tests.simulation.calls import Caller
from tests.simulation.config import CALL_TOPICS, ORDERED, TOPICS, WHOLE, settings
from tests.simulation.device import Device
from tests.simulation.invariants import InvariantChecker
from tests.simulation.peer import ignore
from tests.simulation.publishers import Publishers
from tests.simulation.readers import Readers
from tests.simulation.schedules import ScheduleOwner
from tests.simulation.simulator import Simulator
from tests.simulation.workers import Worker, Workers

_MOST_ROUNDS = 300  # After the last fault, everything must be done within this many rounds of the clients.


def simulate(seed, steps=100):
    """Raise AssertionError if a guarantee is broken, or return how often each thing happened."""
    simulator = Simulator(seed)
    with simulator.installed():
        workload = Workload(simulator)
        for _ in range(steps):
            workload.step()
        workload.calm_down()
        workload.end()
    simulator.events["checksum"] = simulator.checksum
    return simulator.events


class Workload:
    def __init__(self, simulator):
        self.simulator, self.random, disk = simulator, simulator.random, simulator.disk
        self.checker = InvariantChecker(simulator)
        self._lasting = []  # Frames are pipelined on these connections.
        self._unanswered = []  # These frames have an unknown outcome, and are to be sent again.
        self._latest_ns = 0  # The wall clock was never later than this when it jumped.

        disk.failure_rate = disk.kill_rate = 0.1  # The store is made only once, so that is made hard.
        simulator.start()
        disk.failure_rate = disk.kill_rate = 0
        simulator.restart()
        simulator.events.clear()
        self._approach_the_end_of_a_page()
        self.publishers, self.caller, readers = Publishers(self), Caller(self), Readers(self)
        self.workers, self.operator = Workers(self), Operator(self)
        self.device, self.schedules = Device(self), ScheduleOwner(self)
        weights = {
            self.publishers.publish: 10,
            self.publishers.stream: 3,
            self.publishers.burst: 1.5,
            self.publishers.transact: 3,
            self.workers.settle_some: 16,
            self.workers.come_or_go: 4,
            self.caller.act: 7,
            self.device.act: 5,
            self.schedules.act: 1,
            readers.read: 1.5,
            readers.watch: 0.5,
            self.operator.administer: 3,
            self.operator.count: 2,
            self.disturb_a_client: 4,
            self.pass_time: 3,
            self.fill_disk: 0.3,
            self.kill: 0.3,
        }
        # Each seed has a mix of its own, since an even one seldom lets anything pile up.
        self._acts = list(weights)
        self._weights = [weight * self.random.choice([0.4, 1, 1, 2.5]) for weight in weights.values()]
        disk.failure_rate, disk.kill_rate = self.random.choice([0.005, 0.015, 0.04]), 0.004

    def _approach_the_end_of_a_page(self):
        """So few messages would otherwise never reach a second page of 1,024 offsets."""
        topic, count = self.random.choice([WHOLE, "jobs", ORDERED]), 1024 - self.random.randrange(1, 30)
        purge = {"command": "PURGE", "topic": topic, "subscriber": "a"}
        forget = [{"command": "FORGET", "topic": topic}] * (topic == WHOLE)
        self.simulator.ask_all([{"topic": topic, "messages": [{"Payload": ""}] * count}, purge, *forget])
        self.checker.newest = count if topic == WHOLE else 0

    def step(self):
        simulator = self.simulator
        self._resend()
        self.workers.come_back()
        for act in self.random.choices(self._acts, self._weights, k=self.random.randint(1, 5)):
            act()
        simulator.clock.tick(0.01)
        for _ in range(self.random.choice([1, 2, 6])):
            if not simulator.run_once():
                break
        buffers.check_counts(simulator)

    def calm_down(self):
        """With no more faults, and no restart, every frame is answered and every buffer is given back."""
        simulator, disk = self.simulator, self.simulator.disk
        disk.failure_rate, disk.kill_rate, disk.is_full = 0, 0, False
        for peer in simulator.peers:
            peer.resume()
        simulator.until(lambda: simulator.engine, "the store to open")
        simulator.audit()
        self._jump(max(0, self._latest_ns - simulator.clock.time_ns()) + 10**10)
        self.publishers.close_streams()
        self.workers.subscribe(Worker("a"))
        self.workers.subscribe(Worker("b"))
        for _ in range(_MOST_ROUNDS):
            self._resend()
            self.publishers.roll_back()
            simulator.settle()
            if self.workers.ack_all(only=None if self._is_waiting() else "a"):
                continue
            if not (self._is_waiting() or self.caller.is_waiting()):
                break
            self.call(command="DELETE", subscriber="d")  # Its queues may be full, and paused.
            simulator.clock.tick(1.1)
        else:
            raise AssertionError("with no faults, a frame or a call's waiter waits for ever")
        for peer in simulator.peers:
            peer.half_close()
        simulator.until(lambda: not simulator.peers, "the connections to close")
        buffers.check_nothing_is_left(simulator)

    def _is_waiting(self):
        """Acks without an id are left out, since nothing tells when they are handled."""
        peers = (peer for peer in self.simulator.peers if peer not in self.workers.by_peer)
        return self._unanswered or self.publishers.open or any(peer.waiting for peer in peers)

    def end(self):
        """After a last restart, everything can be had, and then nothing is left."""
        simulator = self.simulator
        simulator.settings, self.checker.has_rates = settings(rates=False), False
        simulator.restart()
        assert not simulator.ask(command="TRANSACTIONS")["transactions"]
        simulator.ask_all(
            [
                {"command": "DECLARE", "subscriber": "d"},
                {"command": "DELETE", "subscriber": "d"},
                {"command": "REDRIVE", "topic": WHOLE, "subscriber": "a"},
            ]
        )
        for wait_ns in (RETURN_NS, RECLAIM_NS):  # Some who kept their jobs never come back.
            simulator.clock.tick(wait_ns / 1e9 + 0.1)
            simulator.settle()
        self.workers.subscribe(Worker("a"))
        self.workers.subscribe(Worker("b"))
        simulator.settle()
        while self.workers.ack_all():
            simulator.settle()
        self.checker.drained()
        self.caller.end()
        self.device.end()
        simulator.clock.tick(10**6)
        simulator.settle()
        self.caller.check_forgotten()
        self.schedules.end()
        self.operator.end([*TOPICS, *CALL_TOPICS])
        simulator.audit()

    def call(self, then=ignore, **fields):
        """Send a frame on a connection of its own, or behind those of others on a lasting one."""
        self._lasting = [peer for peer in self._lasting if peer.is_open()]
        if self._lasting and self.random.random() < 0.8:
            self.random.choice(self._lasting).tell(then, **fields)
            return
        peer = self.simulator.connect()
        peer.tell(then, **fields)
        self._lasting.append(peer) if len(self._lasting) < 3 else peer.half_close()

    def insist(self, then, **fields):
        """Send a frame again until its outcome is known."""

        def answered(reply):
            self._unanswered.append(send) if reply is None else then(reply)

        send = partial(self.call, answered, **fields)
        send()

    def _resend(self):
        while self._unanswered and self.simulator.engine:
            self._unanswered.pop(0)()

    # These are the faults that do not come from the disk.

    def disturb_a_client(self):
        peers = [peer for peer in self.simulator.peers if not peer.transport.is_cut]
        stalled = [
            each for each in peers if not (each.transport.client_reads and each.transport.client_sends)
        ]
        if len(stalled) > self.random.randrange(5):
            self.random.choice(stalled).resume()
        elif peers:
            peer = self.random.choice(self.random.choice([peers, [p for p in peers if p.waiting] or peers]))
            faults = {
                "stalled readers": partial(peer.stall, sending=False),
                "stalled writers": partial(peer.stall, sending=True),
                "half-closes": peer.half_close,
                "cuts": peer.cut,
            }
            [fault] = self.random.choices(list(faults), [3, 2, 1, 2])
            self.simulator.events[fault] += 1
            faults[fault]()

    def pass_time(self):
        self.simulator.clock.tick(self.random.choice([0.3, 0.6, 1.1, 2]))
        if self.random.random() < 0.1:
            self.simulator.events["clock jumps"] += 1
            self._jump(self.random.choice([-3600, -5, 5, 3600]) * 10**9)

    def _jump(self, by_ns):
        clock = self.simulator.clock
        self._latest_ns = max(self._latest_ns, clock.wall_ns)
        clock.wall_ns += by_ns
        self.checker.clock_jumped()

    def fill_disk(self):
        self.simulator.disk.is_full = self.random.random() < 0.4

    def kill(self):
        self.simulator.settings = settings(self.random.random() < 0.8, self.random.random() < 0.8)
        self.simulator.restart()
