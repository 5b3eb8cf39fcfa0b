"""Works out which sessions get which messages, for one step of routing.

A step visits each session once, with a bitmap of its messages. Its work is counted as effort, in the units
of core/effort.py, so that a turn can leave the rest for later.
"""

from functools import cached_property

from msgspec import Struct, structs

from ppmq.engine.core.effort import TIMED_MESSAGE
from ppmq.engine.mqtt_sessions.session import Session, SessionMessage, packet_bytes
from ppmq.engine.mqtt_sessions.subscription_index import Recipients, eligible_members

_SHARED_EFFORT = 3  # A shared subscription has a copy of each message.
_TIMED_MESSAGES = 64  # A step may have this many timed messages, however many sessions they are for.

Wanted = dict[Session, list[int]]  # For each QoS, a session has a mask of the messages' indexes.
DueTimes = dict[int, int]  # By index, a message that waits or expires has its due_ns, which may be 0.


class Run(Struct, array_like=True, gc=False):
    """Consecutive messages with one topic name, which were published together."""

    messages: list[SessionMessage]
    qos: int  # No session gets these messages at a higher QoS.
    publisher: str | None  # This is the MQTT client id, or None if they came by another protocol.
    topic: str
    dues: DueTimes

    def part(self, start: int, stop: int) -> "Run":
        dues = {index - start: due_ns for index, due_ns in self.dues.items() if start <= index < stop}
        return Run(self.messages[start:stop], self.qos, self.publisher, self.topic, dues)


class Distribution:
    """Messages, and the sessions that have yet to get them. Those go in the order of their client ids."""

    def __init__(self, messages: list[SessionMessage], wanted: Wanted, dues: DueTimes, now_ns: int) -> None:
        self.messages, self.dues, self.width = messages, dues, len(wanted)
        self.sessions = sorted(wanted.items(), key=lambda each: each[0].client_id, reverse=True)
        self.timed = self.held = 0
        if dues:
            self.timed = sum(1 << index for index in dues)
            # These must pass through a queue, which holds them back or counts them as expired.
            self.held = sum(
                1 << at for at, due_ns in dues.items() if due_ns or messages[at].expires_ns <= now_ns
            )
        self.first = 0  # Once the messages are in the sessions' log, this is the offset of the first.
        self.last_id = ""  # The session with this client id was the last to get them.

    @cached_property
    def size_bytes(self) -> int:
        return packet_bytes(self.messages)


class FanOut:
    def __init__(self) -> None:
        self.runs: list[Run] = []
        self.messages: list[SessionMessage] = []
        self.effort = 0
        self._dues: DueTimes = {}
        self._timed_effort = 0  # The queues will spend this much on the timed messages.
        # The key has the recipients, the highest QoS, and the publisher if No Local makes that matter.
        self._masks: dict[tuple[Recipients, int, str | None], int] = {}
        self._shared: list[tuple[Run, Recipients]] = []

    def take(self, run: Run, recipients: Recipients, most_effort: int) -> Run | None:
        """Add as much of the run as the effort allows, and something if this is empty. Return the rest."""
        count, left, rest = len(run.messages), most_effort - self.effort, None
        if shares := len(recipients.shares):
            count = min(count, left // (shares * (_SHARED_EFFORT + TIMED_MESSAGE * bool(run.dues))))
        if run.dues and recipients.qos:
            each = TIMED_MESSAGE * len(recipients.qos)
            count = min(count, max(_TIMED_MESSAGES - len(self._dues), (left - self._timed_effort) // each))
        if (count := max(count, not self.runs)) <= 0:
            return run
        if count < len(run.messages):
            run, rest = run.part(0, count), run.part(count, len(run.messages))
        self.add(run, recipients)
        return rest

    def add(self, run: Run, recipients: Recipients) -> None:
        key, start = (recipients, run.qos, run.publisher if recipients.own_qos else None), len(self.messages)
        self.runs.append(run)
        self.messages += run.messages
        if key not in self._masks:
            self.effort += recipients.width
        self._masks[key] = self._masks.get(key, 0) | (1 << len(self.messages)) - (1 << start)
        if run.dues:
            self._dues |= {start + index: due_ns for index, due_ns in run.dues.items()}
            self._timed_effort += TIMED_MESSAGE * len(recipients.qos) * len(run.dues)
        if recipients.shares:
            self._shared.append((run, recipients))
            self.effort += len(recipients.shares) * (
                _SHARED_EFFORT * len(run.messages) + TIMED_MESSAGE * len(run.dues)
            )

    def to_subscribers(self, now_ns: int, after: str = "") -> Distribution:
        """Say who gets which message by a subscription of its own, among the client ids after this one."""
        wanted: Wanted = {}
        for (recipients, highest, publisher), mask in self._masks.items():
            for session, qos in recipients.qos.items():
                if session.client_id == publisher:
                    qos = recipients.own_qos.get(session, qos)
                if qos >= 0 and session.client_id > after:
                    wanted.setdefault(session, [0, 0, 0])[min(qos, highest)] |= mask
        return Distribution(self.messages, wanted, self._dues, now_ns)

    def to_shares(self, now_ns: int) -> Distribution | None:
        """Give each shared subscription a copy of each of its messages, and choose a member to get it."""
        if not self._shared:
            return None
        copies: list[SessionMessage] = []
        wanted: Wanted = {}
        dues: DueTimes = {}
        groups = {
            recipients: [(share, eligible_members(readers)) for share, readers in recipients.shares]
            for recipients in {recipients for _, recipients in self._shared}
        }
        for run, recipients in self._shared:
            for share, eligible in groups[recipients]:
                for index, message in enumerate(run.messages):
                    session = share.round_robin(eligible)
                    qos = min(share.members[session].qos, run.qos)
                    wanted.setdefault(session, [0, 0, 0])[qos] |= 1 << len(copies)
                    if index in run.dues:
                        dues[len(copies)] = run.dues[index]
                    copies.append(structs.replace(message, for_filter=share.filter))
        return Distribution(copies, wanted, dues, now_ns)
