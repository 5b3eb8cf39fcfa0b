"""What the clients were told, held against docs/reference/guarantees.md.

Each payload begins with a unique token.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from ppmq.protocol.frames import NEVER
from ppmq.protocol.times import parse_instant_ns
from tests.rig import COUNTS
from tests.simulation.config import ORDER_KEY_RATE, ORDERED, RATE, TIGHT, WHOLE


@dataclass
class Unit:
    """Messages that must appear all or none: a frame's, or a transaction's."""

    topic: str
    tokens: list = field(default_factory=list)
    may_appear: bool = True
    must_appear: bool = False


def token_of(message):
    payload = message["Payload"]
    assert payload, f"offset {message.get('Offset')} was purged, and is still there"
    return int(payload[1 : payload.index(">")])


class InvariantChecker:
    def __init__(self, simulator):
        self._simulator, self._disk, self._clock = simulator, simulator.disk, simulator.clock
        self.has_rates, self.jumps = True, 0
        self.units = []  # by token
        self.due_ns = {}  # by token, where no newer version can make it earlier
        self.received = defaultdict(set)  # tokens, by topic and subscriber
        self.acked = set()
        self.nacked = Counter()  # By topic and subscriber, this counts the confirmed nacks.
        self._offsets = {}  # by token
        self._tokens = {}  # by topic and offset
        self.newest = 0  # Subscriber `a` has been sent the whole topic up to this offset.
        self._counts = {}
        self.ack_sent = set()  # Each entry is a subscriber and a token of ORDERED.
        # A worker has asked to reclaim these, which begins an attempt without a delivery.
        self.reclaimed = set()
        self.postponed = {}  # By subscriber and token of ORDERED, this is its due time and its attempt.
        self._last_of_group = {}  # By subscriber and order key, this is the last offset of ORDERED.
        self.sent_ns = defaultdict(list)  # By topic and order key or None, these are the times of `b`.

    def clock_jumped(self):
        self.jumps += 1
        for by_wall_clock in (self.due_ns, self.postponed, self.sent_ns):
            by_wall_clock.clear()

    def new_token(self, unit):
        unit.tokens.append(len(self.units))
        self.units.append(unit)
        return unit.tokens[-1]

    def confirmed(self, unit):
        unit.must_appear = True
        if unit.topic in (WHOLE, TIGHT):
            assert self._disk.tokens.issuperset(unit.tokens), f"{unit.tokens} were confirmed, and not synced"

    def placed(self, token, offset):
        topic = self.units[token].topic
        if topic == WHOLE:  # elsewhere one may be dropped or replaced before its first commit
            assert token in self._disk.tokens, f"message {token} was shown before it was durable"
        if "/" not in topic:  # those of the pattern come and go, under new epochs
            assert self._offsets.setdefault(token, offset) == offset, f"message {token} was stored twice"
            assert self._tokens.setdefault((topic, offset), token) == token, f"offset {offset} was reused"

    def saw(self, topic, messages):
        for message in messages:
            unit = self.units[token := token_of(message)]
            assert unit.may_appear, f"message {token} was refused, rolled back or is undecided"
            assert unit.topic == topic
            self.placed(token, message["Offset"])

    def delivered(self, topic, subscriber, messages):
        self.saw(topic, messages)
        now_ns, received = self._clock.time_ns(), self.received[topic, subscriber]
        priorities = [message.get("Priority", 0) for message in messages]
        assert topic == "jobs" or priorities == sorted(priorities)  # with Dedupe, a place may stay
        for message in messages:
            token = token_of(message)
            assert token in self._disk.tokens, f"message {token} was delivered before it was durable"
            assert self.due_ns.pop(token, 0) <= now_ns, f"message {token} came before its time"
            if message["Expires"] != NEVER:
                expires_ns = parse_instant_ns(message["Expires"])
                assert expires_ns > self._simulator.pass_began_ns, f"message {token} had expired"
            if (topic, subscriber) == (WHOLE, "a"):
                assert token not in self.acked, f"message {token} came again after a confirmed ack"
                if token not in received:
                    assert message["Offset"] == self.newest + 1, "a message was skipped or overtaken"
                    self.newest += 1
            if topic == ORDERED and subscriber != "d":
                self._in_order(subscriber, token, message)
            if subscriber == "b" and self.has_rates:
                self._within_rate((topic, None), RATE)
                if "OrderKey" in message:
                    self._within_rate((topic, message["OrderKey"]), ORDER_KEY_RATE)
            received.add(token)

    def _in_order(self, subscriber, token, message):
        due_ns, attempt = self.postponed.pop((subscriber, token), (0, None))
        assert due_ns <= self._clock.time_ns(), f"message {token} came before it was postponed to"
        if (subscriber, token) not in self.reclaimed:
            assert attempt in (None, message.get("Attempt", 1)), f"postponing cost message {token} an attempt"
        if order_key := message.get("OrderKey"):
            last = self._last_of_group.get((subscriber, order_key), 0)
            assert message["Offset"] >= last, f"group {order_key} went back to message {token}"
            if 0 < last < message["Offset"]:
                is_settled = (subscriber, self._tokens[ORDERED, last]) in self.ack_sent
                assert is_settled, f"message {token} did not wait for the head of group {order_key}"
            self._last_of_group[subscriber, order_key] = message["Offset"]

    def _within_rate(self, scope, limit):
        times = self.sent_ns[scope]
        assert len(times) < limit or self._clock.time_ns() - times[-limit] >= 10**9, (
            f"{scope} passed its rate"
        )
        times.append(self._simulator.pass_began_ns)  # A slow sync lies between its counting and its sending.

    def counted(self, topics):
        """STATS, after a commit. Subscriber `a` takes every message of the file's topics."""
        for name, topic in topics.items():
            for subscriber, counts in topic["subscribers"].items():
                assert counts["enqueued"] == sum(counts[count] for count in COUNTS), (name, subscriber)
                assert min(counts[count] for count in COUNTS) >= 0, (name, subscriber)
                if subscriber == "a":
                    assert topic["offset"] - topic["unqueued"] <= counts["enqueued"] <= topic["offset"], name
                if subscriber in ("a", "b"):  # nobody deletes these, but `b` leaves the config at times
                    ended = [counts[count] for count in ("enqueued", "acked", "expired", "dropped", "failed")]
                    before = self._counts.get((name, subscriber), ended)
                    assert all(map(int.__le__, before, ended)), f"{name}: counts went back"
                    self._counts[name, subscriber] = ended
        lost = [queue for queue in self._counts if queue[1] not in topics[queue[0]]["subscribers"]]
        assert not lost, f"{lost} vanished"

    def drained(self):
        for name, topic in self._simulator.ask(command="STATS")["topics"].items():
            if counts := topic["subscribers"].get("a"):
                assert counts["failed"] >= self.nacked[name, "a"], f"{name}: failed attempts are not counted"
        for unit in self.units:
            if unit.topic in (WHOLE, ORDERED):
                arrived = self.received[unit.topic, "a"].intersection(unit.tokens)
                assert len(arrived) in (0, len(unit.tokens)), f"only some of {unit.tokens} were stored"
                assert arrived or not unit.must_appear, f"{unit.tokens} were confirmed, and are lost"
