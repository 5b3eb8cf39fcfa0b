"""The clients that subscribe, and ack, nack, postpone, extend or report on what they are sent."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from ppmq.engine.queue.kept_jobs import RECLAIM_NS, RETURN_NS
from tests.simulation.config import CALL_TOPICS, CALLS, LOSSY_CALLS, ORDERED, WHOLE
from tests.simulation.invariants import token_of
from tests.simulation.peer import Peer, ignore

_SHARED_WINDOW = 5


@dataclass(eq=False)
class Worker:
    subscriber: str
    shares_window: bool = False
    keep: str | None = None  # Under this name it reclaims its jobs after a restart.
    peer: Peer | None = None
    subscribed_in: int | None = None  # This is the generation of the engine that confirmed its SUBSCRIBE.
    held: list = field(default_factory=list)  # Each is a topic and a message that it has not settled.
    extended: set = field(default_factory=set)  # These are the tokens whose EXTEND was confirmed.


class Workers:
    def __init__(self, workload):
        self._simulator, self._random = workload.simulator, workload.random
        self._checker, self._caller = workload.checker, workload.caller
        self.by_peer = {}
        self._settled_in = {}  # By subscriber and token, this is the generation of its last ack or nack.
        # An ack or nack that was meant for a lost engine may still arrive, and settle these behind our back.
        self._doubtful = set()
        self._epochs = {}  # These are by topic.
        self._returns = []  # Each of these brings back a worker that has kept its jobs over a kill.
        self._names = count()
        self._simulator.on_lost_engine.append(self._lose_flights)

    def subscribe(self, worker, opening=None, then=ignore, **fields):
        def subscribed(reply):
            if isinstance(reply, dict):
                worker.subscribed_in = self._simulator.generation
                then(reply)

        worker.peer = self._simulator.connect(partial(self._hear, worker))
        self.by_peer[worker.peer] = worker
        if opening:
            worker.peer.tell(command="OPEN", subscriber=worker.subscriber, **opening)
        if worker.shares_window:
            fields |= {"share_window": True, "max_in_flight": _SHARED_WINDOW}
        fields |= {"subscriber": worker.subscriber, "keep": worker.keep, "epochs": True}
        worker.peer.tell(subscribed, command="SUBSCRIBE", **fields)

    def come_back(self):
        """Workers come back soon after a restart."""
        self.by_peer = {peer: worker for peer, worker in self.by_peer.items() if peer.is_open()}
        if self._returns and self._random.random() < 0.3:
            self._returns.pop()()
        if len(self.by_peer) < 2:
            self.subscribe(self._new_worker("ab"[len(self.by_peer)]))

    def come_or_go(self):
        if len(self.by_peer) >= self._random.randrange(2, 7):
            self._simulator.events["dead workers"] += 1
            self.by_peer.pop(peer := self._random.choice(list(self.by_peer)))
            peer.cut()
        elif (subscriber := self._random.choice("aaabbdt")) != "t":
            self.subscribe(self._new_worker(subscriber))
        else:
            opening = {"topic": self._random.choice(["jobs", "lossy"]), "ttl": "0.3s"}
            self.subscribe(Worker(f"temporary{next(self._names)}"), opening)

    def _new_worker(self, subscriber):
        keeps = subscriber == "a" and self._random.random() < 0.3
        return Worker(subscriber, self._random.random() < 0.3, str(next(self._names)) if keeps else None)

    def temporary_ones(self):
        return [w for w in self.by_peer.values() if w.subscribed_in and w.subscriber.startswith("temporary")]

    def settle_some(self):
        if not (busy := [w for w in self._holders() if w.peer.transport.client_reads]):
            return
        worker = self._random.choice(busy)
        topic, chance = self._random.choice(worker.held)[0], self._random.random()
        if topic == CALLS and self._random.random() < 0.5:
            self._report_progress(worker)
        if chance < 0.65:
            self._ack(worker, topic, self._random.choice([1, 5, 100, 100]))
        elif chance < 0.77:
            self._postpone(worker, ORDERED if any(each == ORDERED for each, _ in worker.held) else topic)
        elif chance < 0.9:
            self._nack(worker, CALLS if any(each == CALLS for each, _ in worker.held) else topic)
        else:
            self._extend(worker, topic)

    def ack_all(self, only=None):
        """Return whether there was anything to ack."""
        busy = [worker for worker in self._holders() if only in (None, worker.subscriber)]
        for worker in busy:
            while worker.held:
                self._ack(worker, worker.held[0][0], 100)
        return bool(busy)

    def _holders(self):
        return [worker for peer, worker in self.by_peer.items() if worker.held and peer.is_open()]

    def _lose_flights(self):
        generation = self._simulator.generation
        for peer, worker in self.by_peer.items():
            held, worker.held = worker.held, []
            if not (worker.keep and held and peer.is_open()):
                continue
            if peer in self._simulator.peers:
                # Its connection outlives the engine, so it reclaims by EXTEND, and is not told what it got.
                worker.held = held
                self._doubtful.update((worker.subscriber, token_of(message)) for _, message in held)
                self._extend(worker, held[0][0])
            elif worker.subscribed_in == generation - 1:
                self._returns.append(partial(self._reclaim, worker, held, generation, self._now_ns()))

    def _reclaim(self, old, held, generation, killed_ns):
        def subscribed(reply):
            kept = {(each["topic"], offset) for each in reply["kept"] for offset in each["offsets"]}
            for topic, message in held:
                patience_ns = RECLAIM_NS if token_of(message) in old.extended else RETURN_NS
                if (topic, message["Offset"]) in kept:
                    self._simulator.events["kept jobs"] += 1
                    self._hold(worker, topic, message)
                elif generation == self._simulator.generation and self._now_ns() - killed_ns < patience_ns:
                    assert not self._is_its_alone(old, topic, message), f"{message['Key']} was not kept"

        worker, offsets = Worker(old.subscriber, old.shares_window, old.keep), defaultdict(list)
        for topic, message in held:
            offsets[topic].append(message["Offset"])
            self._checker.reclaimed.add((old.subscriber, token_of(message)))
        running = [{"topic": t, "epoch": self._epochs[t], "offsets": each} for t, each in offsets.items()]
        self.subscribe(worker, then=subscribed, running=running)

    def _now_ns(self):
        return self._simulator.clock.monotonic_ns()

    def _hear(self, worker, frame):
        topic = frame["topic"]
        self._epochs[topic] = frame["epoch"]
        self._simulator.events["deliveries"] += 1
        self._checker.delivered(topic, worker.subscriber, frame["messages"])
        for message in frame["messages"]:
            self._hold(worker, topic, message)
            if topic in CALL_TOPICS:
                self._caller.delivered(message["Call"])
        if worker.shares_window and worker.peer.is_open():
            held = sum(self._is_its_alone(worker, *each) for each in worker.held)
            assert held <= _SHARED_WINDOW, f"a worker holds {held} messages, past its shared window"

    def _hold(self, worker, topic, message):
        name, generation = (worker.subscriber, token_of(message)), self._simulator.generation
        if self._settled_in.get(name, generation) != generation:
            self._doubtful.add(name)
        if self._is_its_alone(worker, topic, message):
            for other in self._holders():
                is_double = other.subscriber == worker.subscriber and any(
                    (each, held["Offset"]) == (topic, message["Offset"]) for each, held in other.held
                )
                assert not is_double, f"two workers hold message {name[1]}"
        worker.extended.discard(name[1])
        worker.held.append((topic, message))

    def _is_its_alone(self, worker, topic, message):
        """On the other topics, a message may leave flight without its worker's knowledge."""
        return topic in (WHOLE, ORDERED) and self._is_sure(worker, message)

    def _is_sure(self, worker, message):
        return (worker.subscriber, token_of(message)) not in self._doubtful

    def _take(self, worker, topic, most):
        mine = [message for name, message in worker.held if name == topic]
        taken = mine if most >= len(mine) else self._random.sample(mine, most)
        gone = set(map(id, taken))
        worker.held = [entry for entry in worker.held if id(entry[1]) not in gone]
        for message in taken:
            self._settled_in[worker.subscriber, token_of(message)] = self._simulator.generation
        return taken

    def _ack(self, worker, topic, most):
        def confirmed(reply):
            if isinstance(reply, dict) and generation == self._simulator.generation:
                sure = [message for message in messages if self._is_sure(worker, message)]
                if (topic, worker.subscriber) == (WHOLE, "a"):
                    self._checker.acked.update(map(token_of, sure))
                elif topic == CALLS:
                    self._caller.acked({each["Call"]: frame["results"][each["Call"]] for each in sure})

        generation, messages = self._simulator.generation, self._take(worker, topic, most)
        by, has_id = self._random.choice(["Key", "Offset"]), self._random.random() < 0.5
        if topic == LOSSY_CALLS:  # A late ack by key could end a newer call, without a result.
            by = "Offset"
        frame = {"topic": topic, "subscriber": worker.subscriber, "acks": [each[by] for each in messages]}
        if topic == ORDERED:
            self._checker.ack_sent.update((worker.subscriber, token_of(message)) for message in messages)
        elif topic in CALL_TOPICS:
            frame["results"] = {each["Call"]: self._caller.new_result(each["Call"]) for each in messages}
        worker.peer.tell(confirmed if has_id else ignore, has_id, **frame)

    def _nack(self, worker, topic):
        def confirmed(reply):
            if not isinstance(reply, dict) or generation != self._simulator.generation:
                return
            self._checker.nacked[topic, worker.subscriber] += reply["count"]
            for each in messages if topic == CALLS and reply["count"] == len(messages) else ():
                if self._is_sure(worker, each):
                    self._caller.nacked(each["Call"], each.get("Attempt", 1), detail)

        generation, messages = self._simulator.generation, self._take(worker, topic, 3)
        detail = f"traceback {next(self._names)}"
        fate = self._random.choice([{}, {}, {"delay": "1s"}, {"dead": topic != ORDERED}])
        frame = {"topic": topic, "subscriber": worker.subscriber, "keys": [m["Offset"] for m in messages]}
        worker.peer.tell(confirmed, command="NACK", detail=detail, **frame, **fate)

    def _report_progress(self, worker):
        def confirmed(reply):
            if isinstance(reply, dict) and reply["count"]:
                self._caller.progressed(call)

        call = next(message["Call"] for topic, message in worker.held if topic == CALLS)
        frame = {"topic": CALLS, "subscriber": worker.subscriber, "call": call}
        worker.peer.tell(confirmed, command="PROGRESS", payload=self._caller.new_progress(call), **frame)

    def _extend(self, worker, topic):
        def confirmed(reply):
            if isinstance(reply, dict) and generation == self._simulator.generation:
                worker.extended.update(
                    token_of(each) for _, each in worker.held if any(each is m for m in own)
                )

        generation, own = self._simulator.generation, [each for name, each in worker.held if name == topic]
        frame = {"topic": topic, "subscriber": worker.subscriber, "keys": [each["Offset"] for each in own]}
        worker.peer.tell(confirmed, command="EXTEND", **frame)

    def _postpone(self, worker, topic):
        def confirmed(reply):
            is_unchanged = (
                before == (simulator.generation, checker.jumps) and simulator.clock.time_ns() < due_ns
            )
            if (
                isinstance(reply, dict)
                and topic == ORDERED
                and is_unchanged
                and self._is_sure(worker, message)
            ):
                assert reply["count"] == 1, "a message in flight could not be postponed"
                simulator.events["postponed"] += 1
                checker.postponed[worker.subscriber, token_of(message)] = due_ns, message.get("Attempt", 1)

        simulator, checker, [message] = self._simulator, self._checker, self._take(worker, topic, 1)
        before, due_ns = (simulator.generation, checker.jumps), simulator.clock.time_ns() + 10**9
        frame = {"topic": topic, "subscriber": worker.subscriber, "keys": [message["Offset"]], "delay": "1s"}
        worker.peer.tell(confirmed, command="NACK", postpone=True, **frame)
