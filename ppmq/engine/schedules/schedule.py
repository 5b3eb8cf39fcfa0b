"""One schedule: which of its ticks is to be published next, whatever the wall clock does."""

from functools import cached_property
from typing import TYPE_CHECKING

from msgspec import DecodeError, Struct, json

from ppmq.protocol.frames import Message

if TYPE_CHECKING:
    from ppmq.protocol.cron import Cron

LATE_S = 60  # Once a tick is this late, only the last of those that are due is published.
# A clock that goes back by more than this was corrected. After a smaller step, a schedule simply waits.
CORRECTION_S = 3600
_SPANS = 4


class Maker(Struct, frozen=True, array_like=True):
    """Who declared a schedule. Its ticks are published with the rights that this user has at the time."""

    user: str
    has_password: bool = False  # It logged in with a password, and so loses its rights with that.


class ScheduleEntry(Struct, array_like=True):
    """Times are whole seconds since 1970."""

    cron: str
    time_zone: str
    topic: str
    maker: Maker | None  # With None, the config file defines it.
    done_s: int  # The ticks up to this time are published or skipped.
    last_s: int = 0  # This tick was the last to be published.
    # Each span has a first and a last tick, and every tick that was ever published lies within one. So none
    # is repeated after the clock is set back.
    spans: list[tuple[int, int]] = []
    # These are the first tick of the latest run that was skipped, and the tick that ended that run.
    skipped: tuple[int, int] | None = None


class Schedule:
    def __init__(self, name: str, entry: ScheduleEntry) -> None:
        self.name, self.entry = name, entry
        self.wake_s = 0  # The registry looks at this schedule again at this time.
        self.trouble: str | None = None  # This says why the tick that is due could not be published.
        self.tries = 0  # Publishing that tick has failed this often.

    @cached_property
    def cron(self) -> "Cron":
        """This raises ValueError on a host that lacks the time zone."""
        from ppmq.protocol.cron import Cron

        return Cron(self.entry.cron, self.entry.time_zone)

    def next_s(self) -> int:
        """Return the first tick that is neither published nor skipped."""
        tick_s = self.cron.after(self.entry.done_s)
        for first_s, last_s in self.entry.spans:
            if first_s <= tick_s <= last_s:
                tick_s = self.cron.after(last_s)
        return tick_s

    def due_s(self, now_s: int, started_s: int) -> int:
        """Return the tick to publish next.

        Of the ticks that were missed before the daemon's start, only the last is published. The same goes for
        all ticks that are due, once the first of them is LATE_S late.
        """
        tick_s = self.next_s()
        until_s = now_s if tick_s <= now_s - LATE_S else min(started_s, now_s)
        if tick_s >= until_s:
            return tick_s
        tick_s = self.cron.latest(tick_s, until_s)
        for first_s, last_s in self.entry.spans:
            if first_s <= tick_s <= last_s:  # The clock has come forward again to where it once was.
                self.entry.done_s = last_s
                return self.due_s(now_s, started_s)
        return tick_s

    def record(self, tick_s: int) -> bool:
        """Remember that the tick is published, and say whether any were skipped on the way to it."""
        entry, first_s = self.entry, self.next_s()
        if first_s < tick_s:
            entry.skipped = (first_s, tick_s)
        spans = sorted([*entry.spans, (tick_s, tick_s)])
        index = spans.index((tick_s, tick_s))
        # A gap is remembered only if it is long enough for a corrected clock to land in.
        if index and spans[index - 1][1] == entry.done_s and tick_s - first_s < CORRECTION_S:
            _join(spans, index)
        elif len(spans) > _SPANS:
            _join(spans, min(range(1, len(spans)), key=lambda at: spans[at][0] - spans[at - 1][1]))
        entry.spans, entry.done_s, entry.last_s = spans, tick_s, tick_s
        return first_s < tick_s

    def follow_correction(self, now_s: int) -> bool:
        """Go on from now if the clock was corrected backwards, and say whether it was."""
        if is_corrected := self.entry.done_s > now_s + CORRECTION_S:
            self.entry.done_s = now_s
        return is_corrected


def scheduled_message(stored: bytes | None) -> Message | None:
    """Decode a schedule's stored message, or return None if it is damaged."""
    try:
        return json.decode(stored or b"", type=Message)
    except (DecodeError, UnicodeDecodeError):
        return None


def _join(spans: list[tuple[int, int]], index: int) -> None:
    spans[index - 1 : index + 1] = [(spans[index - 1][0], spans[index][1])]
