"""What docs/reference/queues.md says of a queue, as plain lists with no thought of speed."""

from collections import Counter
from dataclasses import dataclass
from itertools import count


@dataclass
class Item:
    offset: int
    key: str | None
    priority: int
    place: int
    state: str = "ready"  # or delayed, in_flight, dead
    due: float = 0
    expires: float = 0
    attempts: int = 0
    redelivery: bool = False
    holder: object = None
    deadline: float = 0
    superseded: bool = False
    suspect: bool = False
    group: str | None = None
    joined: int = 0  # This orders its group.
    takes_turns: bool = False  # It was a follower, so it may wait for others of its priority.


class ModelQueue:
    def __init__(self, rules):
        self.rules = rules
        self.items = []
        self.ended = Counter()
        self.joins = count(1)
        self.sent = []  # Each delivered message has its time and its group here.

    def counts(self):
        states = ("delayed" if self.is_behind(item) else item.state for item in self.items)
        return dict(self.ended + Counter(states))

    def is_behind(self, item):
        mates = [other for other in self.items if other.group == item.group and other.state != "dead"]
        return bool(item.group) and item in mates and any(other.joined < item.joined for other in mates)

    def join(self, item):
        item.joined = next(self.joins)
        item.takes_turns = self.is_behind(item)

    def room(self, now, rate, group=None):
        """How many more deliveries this rate allows now, to the queue or to one group."""
        if not rate:
            return float("inf")
        return rate[0] - sum(at > now - rate[1] and group in (None, its) for at, its in self.sent)

    def held_by(self, holder):
        return [item for item in self.items if item.state == "in_flight" and item.holder is holder]

    def deliverable(self, now):
        """In the order of delivery, but for what `may_pass` allows."""
        if self.room(now, self.rules.rate) <= 0:
            return []
        busy = {item.key for item in self.items if item.state == "in_flight" and item.key}
        ready = [item for item in self.items if item.state == "ready" and item.key not in busy]
        ready = [item for item in ready if not self.is_behind(item)]
        ready = [i for i in ready if not i.group or self.room(now, self.rules.order_key_rate, i.group) > 0]
        return sorted(ready, key=lambda item: (item.priority, not item.redelivery, item.place))

    def may_pass(self, item, earlier):
        """Groups take turns, and a redelivery that has waited for its group's rate may count as fresh."""
        if item.priority != earlier.priority:
            return False
        if self.rules.order_key_rate and earlier.group:
            return True
        return earlier.takes_turns and item.redelivery == earlier.redelivery

    def publish(self, now, offset, key, priority, delay, ttl, group):
        new = Item(offset, key if self.rules.dedupe else None, priority, offset, group=group)
        new.due, new.expires = delay and now + delay, ttl and now + ttl
        old = next((item for item in self.items if new.key and item.key == key and not item.superseded), None)
        if old and old.state == "in_flight":
            old.superseded = True
        elif old:
            self.end(old, "replaced")
            if old.state != "dead":
                new.due = min(new.due, old.due)
                if group == old.group and (group or priority >= old.priority):
                    new.priority, new.place = min(priority, old.priority), old.place
                    new.redelivery = old.state == "ready" and old.redelivery and priority >= old.priority
                    new.joined, new.takes_turns = old.joined, old.takes_turns
        new.state = "delayed" if new.due else "ready"
        self.items.append(new)
        if not new.joined:
            self.join(new)

    def deliver(self, now, item, holder):
        item.state, item.holder = "in_flight", holder
        self.sent.append((now, item.group))
        item.deadline = self.rules.ack_retry and now + self.rules.ack_retry

    def end(self, item, how):
        self.items.remove(item)
        self.ended[how] += 1

    def hand_back(self, item):
        if item.superseded:
            self.end(item, "replaced")
        else:
            item.state, item.redelivery = "ready", True

    def postpone(self, now, item, delay):
        self.hand_back(item)
        if delay:
            item.state, item.due = "delayed", now + delay

    def fail(self, now, item, to_blame=True, delay=None, dead=False, lost=False):
        if item.superseded:
            self.end(item, "replaced")
            return
        rules = self.rules
        item.attempts += 1
        item.suspect = lost and bool(rules.max_attempts)
        if dead or (to_blame and item.attempts >= (rules.max_attempts or float("inf"))):
            item.state, item.due = "dead", rules.dead_ttl and now + rules.dead_ttl
            return
        if delay is None:
            delay = (
                rules.retry_delays[min(item.attempts, len(rules.retry_delays)) - 1]
                if rules.retry_delays
                else 0
            )
        item.state, item.due, item.redelivery = "delayed" if delay else "ready", delay and now + delay, True

    def redrive(self, item):
        item.state, item.due, item.attempts, item.redelivery, item.suspect = "ready", 0, 0, False, False
        self.join(item)

    def restart(self):
        """On disk a message in flight is still where it was."""
        for item in [item for item in self.items if item.state == "in_flight"]:
            if item.superseded:
                self.end(item, "replaced")
            item.state = "ready"

    def pass_time(self, now):
        held = Counter(item.holder for item in self.items if item.state == "in_flight")
        for item in list(self.items):
            if item.state == "in_flight" and 0 < item.deadline <= now:
                self.fail(now, item, to_blame=held[item.holder] == 1, lost=True)
        for item in list(self.items):
            if 0 < item.expires <= now:
                self.end(item, "replaced" if item.superseded else "expired")
            elif item.state == "dead" and 0 < item.due <= now:
                self.end(item, "dropped")
            elif item.state == "delayed" and item.due <= now:
                item.state, item.due, item.redelivery = "ready", 0, item.attempts > 0
