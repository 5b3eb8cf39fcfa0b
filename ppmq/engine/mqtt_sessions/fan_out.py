"""Works out which sessions get which messages, for one step of routing.

A step visits each session once, with a bitmap of its messages. Whatever costs more than that is counted as
effort, in units of about a microsecond, so that a turn can leave the rest for later.
"""

from msgspec import Struct, structs

from ppmq.engine.core.bitmaps import members
from ppmq.engine.mqtt_sessions.session import Session, SessionMessage
from ppmq.engine.mqtt_sessions.subscription_index import Recipients, eligible_members

_TIMED_EFFORT = 20  # A message that waits or expires has keys of its own in each queue.
_SHARED_EFFORT = 3  # A shared subscription has a copy of each message.

Wanted = dict[Session, list[int]]  # For each QoS, a session has a mask of the messages' indexes.
DueTimes = dict[int, int]  # By index, a message that waits or expires has its due_ns, which may be 0.


class Run(Struct, array_like=True, gc=False):
    """Consecutive messages with one topic name, which were published together."""

    messages: list[SessionMessage]
    qos: int  # No session gets them at a higher one.
    publisher: str | None  # This is a client id, unless they came in a frame.
    topic: str
    dues: DueTimes

    def part(self, start: int, stop: int) -> "Run":
        dues = {index - start: due_ns for index, due_ns in self.dues.items() if start <= index < stop}
        return Run(self.messages[start:stop], self.qos, self.publisher, self.topic, dues)


class FanOut:
    def __init__(self) -> None:
        self.messages: list[SessionMessage] = []
        self.dues: DueTimes = {}
        self.effort = 0
        # The key has the recipients, the highest QoS, and the publisher if No Local makes that matter.
        self._masks: dict[tuple[Recipients, int, str | None], int] = {}

    def take(self, run: Run, recipients: Recipients, most_effort: int) -> Run | None:
        """Add at least one message of the run, and more while the effort allows. Return the rest."""
        shares, rest = len(recipients.shares), None
        each = _SHARED_EFFORT * shares + _TIMED_EFFORT * (len(recipients.qos) + shares) * bool(run.dues)
        if each and (count := max(1, (most_effort - self.effort) // each)) < len(run.messages):
            run, rest = run.part(0, count), run.part(count, len(run.messages))
        key, start = (recipients, run.qos, run.publisher if recipients.own_qos else None), len(self.messages)
        self.effort += each * len(run.messages) + (0 if key in self._masks else recipients.width)
        self.messages += run.messages
        if run.dues:
            self.dues |= {start + index: due_ns for index, due_ns in run.dues.items()}
        self._masks[key] = self._masks.get(key, 0) | (1 << len(self.messages)) - (1 << start)
        return rest

    def assign(self) -> Wanted:
        """Say who gets which message. Each shared subscription gets copies of its own, added here."""
        wanted: Wanted = {}
        messages, dues = self.messages, self.dues
        for (recipients, highest, publisher), mask in self._masks.items():
            for session, qos in recipients.qos.items():
                if session.client_id == publisher and (qos := recipients.own_qos.get(session, qos)) < 0:
                    continue
                wanted.setdefault(session, [0, 0, 0])[min(qos, highest)] |= mask
        shared = sorted(
            (index, highest, number)
            for number, ((recipients, highest, _), mask) in enumerate(self._masks.items())
            if recipients.shares
            for index in members(mask, 0)
        )
        groups = [
            [(share, eligible_members(readers)) for share, readers in recipients.shares]
            for recipients, _, _ in (self._masks if shared else ())
        ]
        for index, highest, number in shared:
            for share, eligible in groups[number]:
                session = share.round_robin(eligible)
                qos = min(share.members[session].qos, highest)
                wanted.setdefault(session, [0, 0, 0])[qos] |= 1 << len(messages)
                if index in dues:
                    dues[len(messages)] = dues[index]
                messages.append(structs.replace(messages[index], for_filter=share.filter))
        return wanted
