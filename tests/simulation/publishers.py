"""The clients that publish: with each safeguard for a resend, without an id, and in transactions."""

from datetime import UTC, datetime
from functools import partial

from ppmq.protocol.errors import Refused
from tests.simulation.config import ORDERED, TIGHT, TOPICS, WHOLE
from tests.simulation.invariants import Unit
from tests.simulation.peer import ignore


def some_topic(random):
    return random.choice([WHOLE, "jobs", ORDERED, ORDERED, *TOPICS, f"chat/{random.randrange(3)}"])


class Publishers:
    def __init__(self, workload):
        self._workload, self._simulator = workload, workload.simulator
        self._random, self._checker = workload.random, workload.checker
        self._large_share = self._random.choice([0.02, 0.1, 0.5])
        self._streams = []  # Only these connections carry frames that may be deferred for a full queue.
        self.open = {}  # These are the units of the prepared transactions, by name.

    def publish(self):
        unit, safeguard, workload = Unit(some_topic(self._random)), self._random.randrange(4), self._workload
        frame, answered = {"topic": unit.topic, "messages": self._messages(unit)}, partial(self._note, unit)
        if safeguard == 0 or unit.topic not in TOPICS:
            workload.call(answered, **frame)
        elif safeguard == 1:
            workload.insist(answered, **frame, receipt=str(unit.tokens[0]))
        elif safeguard == 2:
            for token, message in zip(unit.tokens, frame["messages"], strict=True):
                message["IdempotencyKey"] = str(token)
            workload.insist(answered, **frame)
        else:
            workload.insist(answered, **frame, producer=str(unit.tokens[0]), sequence=1)

    def stream(self):
        """Send several frames at once, most of them without an id."""
        self._streams = [peer for peer in self._streams if peer.is_open()]
        if len(self._streams) < self._random.randint(1, 3):
            self._streams.append(self._simulator.connect())
        peer = self._random.choice(self._streams)
        for _ in range(self._random.randint(1, 3)):
            unit, has_id = Unit(self._random.choice([TIGHT, TIGHT, WHOLE])), self._random.random() < 0.25
            peer.tell(partial(self._note, unit), has_id, topic=unit.topic, messages=self._messages(unit))

    def burst(self):
        """Publish with no more than a receipt, turn after turn, so that commits hold records alone."""
        random, workload = self._random, self._workload
        self._simulator.run_once()
        for _ in range(random.randint(2, 5)):
            unit = Unit(random.choice([ORDERED, ORDERED, "jobs"]))
            messages = [
                {"Payload": f"<{self._checker.new_token(unit)}>", "Key": f"k{random.randrange(12)}"}
                for _ in range(random.choice([1, 1, 3]))
            ]
            receipt = str(unit.tokens[0])
            workload.insist(partial(self._note, unit), topic=unit.topic, messages=messages, receipt=receipt)
            if random.random() < 0.3:
                workload.workers.settle_some()
            self._simulator.run_once()
            self._simulator.run_once()
        if random.random() < 0.15:
            workload.kill()

    def close_streams(self):
        for peer in self._streams:
            peer.half_close()

    def transact(self):
        def prepared(reply):
            if isinstance(reply, dict):
                self.open[name] = unit
            else:
                self._workload.insist(ignore, command="ROLLBACK", transaction=name)

        if self.open and self._random.random() < 0.8:
            unit = self.open.pop(name := self._random.choice(list(self.open)))
        else:
            unit, name = Unit(some_topic(self._random), may_appear=False), str(len(self._checker.units))
        if unit.tokens and self._random.random() < 0.7:
            self._decide(name, unit, commit=self._random.random() < 0.7)
        else:
            part = {"topic": unit.topic, "messages": self._messages(unit), "part": str(unit.tokens[-1])}
            self._workload.insist(prepared, command="PREPARE", transaction=name, group="g", **part)

    def roll_back(self):
        while self.open:
            self._decide(*self.open.popitem(), commit=False)

    def _decide(self, name, unit, commit):
        def decided(reply):
            assert isinstance(reply, dict), reply
            unit.must_appear = commit

        unit.may_appear = commit
        self._workload.insist(decided, command="COMMIT" if commit else "ROLLBACK", transaction=name)

    def _note(self, unit, reply):
        if isinstance(reply, Refused):
            unit.may_appear = False
        elif reply is not None:
            self._checker.confirmed(unit)
            if any(reply.get("offsets", ())):  # A producer's duplicates have the offset 0.
                for token, offset in zip(unit.tokens, reply["offsets"], strict=True):
                    self._checker.placed(token, offset)

    def _messages(self, unit):
        random, messages = self._random, []
        is_plain, count = random.random() < 0.35, random.choices([1, 3, 8, 30, 280], [40, 30, 20, 3, 0.1])[0]
        for _ in range(count):
            token = self._checker.new_token(unit)
            size = random.choice([900, 20_000, 40_000]) * (count <= 3 and random.random() < self._large_share)
            messages.append({"Payload": f"<{token}>" + "x" * size})
            if not is_plain:
                messages[-1] |= self._fields(unit, token)
        return messages

    def _fields(self, unit, token):
        random, now_ns = self._random, self._simulator.clock.time_ns()
        fields = {
            "Key": f"k{random.randrange(12)}",
            "RouteKey": random.choice([None, "home/a", "home/a", "shed"]),
            "Retain": random.random() < 0.1,
        }
        if unit.topic == WHOLE:
            return fields
        fields |= {"Priority": random.randrange(3), "OrderKey": random.choice([None, *"wxyz"])}
        if random.random() < 0.2 and unit.topic != ORDERED:
            fields["Expires"] = _instant(now_ns / 1e9 + random.uniform(-1, 6))
        if random.random() < 0.2:
            fields |= random.choice([{"Delay": "1s"}, {"At": _instant(now_ns / 1e9 + 1.001)}])
            if unit.topic != "jobs" and unit.may_appear:
                self._checker.due_ns[token] = now_ns + 10**9
        return fields


def _instant(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat()
