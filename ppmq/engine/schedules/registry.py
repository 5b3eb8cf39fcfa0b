"""All schedules, and the timer that publishes their ticks. Their messages stay on disk.

A tick's message and its schedule's entry are written in the same commit, so each tick is published once.
"""

import logging
from collections.abc import Callable

from msgspec import json, msgpack
from sortedcontainers import SortedList

from ppmq.config.schedules import SCHEDULED, ScheduleSettings
from ppmq.config.settings import Settings
from ppmq.engine.core import effort, keys
from ppmq.engine.core.access import EVERYTHING, Access, RightsTable
from ppmq.engine.core.context import Context
from ppmq.engine.core.scheduler import Timer
from ppmq.engine.publish.publisher import Publisher
from ppmq.engine.schedules.schedule import CORRECTION_S, Maker, Schedule, ScheduleEntry, scheduled_message
from ppmq.protocol.errors import Refused, quoted
from ppmq.protocol.frames import Message
from ppmq.protocol.limits import SECOND_NS
from ppmq.protocol.times import format_second

# This publishes a message to a topic with these rights, or raises Refused.
PublishTick = Callable[[Access, str, Message], None]

_TICK_EFFORT = 150
_SEARCH_EFFORT = 1500  # This is for finding the last of many ticks.
_LONGEST_RETRY_S = 10
_CLOCK_CHECK_NS = 10 * SECOND_NS

_log = logging.getLogger("ppmq")


class Schedules:
    """This holds all schedules. It refuses nothing, as the commands have checked names and limits."""

    def __init__(
        self, context: Context, publisher: Publisher, has_password: Callable[[str], bool], settings: Settings
    ) -> None:
        self._context, self._writes = context, context.writes
        self._publisher, self._has_password = publisher, has_password
        self.by_name: dict[str, Schedule] = {}
        self.troubled: dict[str, Schedule] = {}
        self._waking: SortedList[tuple[int, str]] = SortedList()  # This has each schedule's wake_s and name.
        self._timer = Timer(context.wall, self._fire_due)
        self._clock_check = Timer(context.monotonic, self._check_clock)
        self._started_s = self._latest_s = self._now_s()
        self._in_file: dict[str, ScheduleSettings] = {}
        for key, stored in self._writes.items(keys.SCHEDULES):
            self._add(Schedule(key.decode(), msgpack.decode(stored, type=ScheduleEntry)))
        self.configure(settings)

    def start(self, publish: PublishTick) -> None:
        """The engine calls this before its first turn."""
        self._publish = publish

    def configure(self, settings: Settings) -> None:
        """Take up the config file. It wins over a declaration of the same name."""
        self._rights = RightsTable(settings)
        before, self._in_file = self._in_file, {schedule.name: schedule for schedule in settings.schedules}
        for schedule in list(self.by_name.values()):
            if schedule.entry.maker is None and schedule.name not in self._in_file:
                self.delete(schedule)
        for name, wanted in self._in_file.items():
            if before.get(name) != wanted:
                self.declare(wanted, None)
        for schedule in self.troubled.values():
            self._wake_at(schedule, self._now_s())

    def declare(self, settings: ScheduleSettings, maker: Maker | None) -> Schedule:
        """Make or change a schedule. It keeps its place among its ticks unless those change."""
        name, now_s = settings.name, self._now_s()
        times = " ".join(settings.cron.split()), settings.time_zone
        old = self.by_name.get(name)
        entry = old.entry if old else ScheduleEntry(*times, settings.topic, maker, now_s)
        if old and times != (entry.cron, entry.time_zone):
            entry.done_s = max(entry.done_s, now_s)
        if not self.has_message(settings):
            self._writes.put(keys.SCHEDULED_MESSAGES + name.encode(), message := _encoded(settings))
            self._writes.added_bytes += len(message)
        elif old and (entry.cron, entry.time_zone, entry.topic, entry.maker) == (
            *times,
            settings.topic,
            maker,
        ):
            return old
        if old:
            self._remove(old)
        entry.cron, entry.time_zone, entry.topic, entry.maker = *times, settings.topic, maker
        self._add(schedule := Schedule(name, entry))
        self._save(schedule)
        return schedule

    def has_message(self, settings: ScheduleSettings) -> bool:
        """Say whether the schedule is stored with this message already."""
        return self._writes.get(keys.SCHEDULED_MESSAGES + settings.name.encode()) == _encoded(settings)

    def delete(self, schedule: Schedule) -> None:
        self._remove(schedule)
        for prefix in (keys.SCHEDULES, keys.SCHEDULED_MESSAGES):
            self._writes.delete(prefix + schedule.name.encode())

    def access_of(self, maker: Maker | None) -> Access:
        """Return the rights that a schedule's maker has now."""
        if maker is None or maker.user == EVERYTHING.user:
            return EVERYTHING
        if (listed := self._rights.users.get(maker.user)) and listed.unix_user:
            return Access.of(maker.user, listed)
        rights = self._rights.on_network(maker.user)
        if rights is None or (maker.has_password and not self._has_password(maker.user)):
            return Access(maker.user)
        return Access.of(maker.user, rights)

    def troubles(self) -> dict[str, str]:
        """Return what the daemon's `trouble` says of schedules."""
        for schedule in self.troubled.values():
            others = f" (nor can {len(self.troubled) - 1:,} more)" if len(self.troubled) > 1 else ""
            return {
                "schedules": f"schedule {quoted(schedule.name)} cannot publish{others}: {schedule.trouble}"
            }
        return {}

    def _now_s(self) -> int:
        return self._context.wall.now_ns() // SECOND_NS

    def _add(self, schedule: Schedule) -> None:
        """Its next tick is found when it first wakes, so that loading thousands takes no long turn."""
        self.by_name[schedule.name] = schedule
        self._wake_at(schedule, self._now_s())
        self._clock_check.fire_by(self._context.monotonic.now_ns() + _CLOCK_CHECK_NS)

    def _remove(self, schedule: Schedule) -> None:
        del self.by_name[schedule.name]
        self.troubled.pop(schedule.name, None)
        self._waking.remove((schedule.wake_s, schedule.name))

    def _save(self, schedule: Schedule) -> None:
        self._writes.put(keys.SCHEDULES + schedule.name.encode(), msgpack.encode(schedule.entry))

    def _wake_at(self, schedule: Schedule, wake_s: int) -> None:
        self._waking.discard((schedule.wake_s, schedule.name))
        schedule.wake_s = wake_s
        self._waking.add((wake_s, schedule.name))
        self._timer.fire_by(wake_s * SECOND_NS)

    def _check_clock(self) -> None:
        """A timer on the wall clock cannot notice that the clock has gone back, so this one is monotonic."""
        now_s = self._now_s()
        if now_s < self._latest_s - CORRECTION_S:
            _log.warning("the clock has gone back from %s", format_second(self._latest_s))
            self._latest_s = now_s
            self._started_s = min(self._started_s, now_s)
            for schedule in self.by_name.values():
                schedule.wake_s = now_s
            self._waking = SortedList((now_s, name) for name in self.by_name)
            self._timer.fire_by(now_s * SECOND_NS)
        self._latest_s = max(self._latest_s, now_s)
        if self.by_name:
            self._clock_check.fire_by(self._context.monotonic.now_ns() + _CLOCK_CHECK_NS)

    def _fire_due(self) -> None:
        """Publish one slice of the ticks that are due."""
        context, now_s, waking = self._context, self._now_s(), self._waking
        self._latest_s, until = max(self._latest_s, now_s), context.effort + 2 * effort.SLICE
        while waking and waking[0][0] <= now_s and context.effort < until:
            schedule = self.by_name[waking[0][1]]
            context.effort += _TICK_EFFORT
            try:
                wake_s = self._advance(schedule, now_s)
            except (Refused, ValueError) as error:
                self._set_trouble(schedule, str(error))
                wake_s = now_s + min(schedule.tries, _LONGEST_RETRY_S)
            self._wake_at(schedule, wake_s)
        self._publisher.flush()
        if waking:
            self._timer.fire_by(waking[0][0] * SECOND_NS)

    def _advance(self, schedule: Schedule, now_s: int) -> int:
        """Publish a tick if one is due, and return when the next one is."""
        if schedule.follow_correction(now_s):
            self._save(schedule)
        if schedule.next_s() < now_s - 1:
            self._context.effort += _SEARCH_EFFORT
        if (tick_s := schedule.due_s(now_s, self._started_s)) <= now_s:
            self._publish_tick(schedule, tick_s)
            tick_s = schedule.next_s()
        if self.troubled.pop(schedule.name, None):
            _log.info("schedule %s goes on", quoted(schedule.name))
            schedule.trouble, schedule.tries = None, 0
        self._context.effort += max(0, tick_s - now_s) // 86_400  # The search for it went day by day.
        return tick_s

    def _publish_tick(self, schedule: Schedule, tick_s: int) -> None:
        stored = self._writes.get(keys.SCHEDULED_MESSAGES + schedule.name.encode()) or b""
        self._context.effort += 5 * len(stored) // effort.BYTES_A_UNIT
        message, entry = scheduled_message(stored), schedule.entry
        if message is None:
            raise ValueError("its stored message is damaged; declare it again")
        message.tags = (message.tags or {}) | {SCHEDULED: format_second(tick_s)}
        self._publish(self.access_of(entry.maker), entry.topic, message)
        if schedule.record(tick_s) and entry.skipped:
            _log.warning(
                "schedule %s missed its ticks from %s on, and publishes only the last, of %s",
                quoted(schedule.name),
                *map(format_second, entry.skipped),
            )
        self._save(schedule)

    def _set_trouble(self, schedule: Schedule, trouble: str) -> None:
        if not schedule.tries:
            _log.warning("schedule %s cannot publish, and will try again: %s", quoted(schedule.name), trouble)
        schedule.trouble, schedule.tries = trouble, schedule.tries + 1
        self.troubled[schedule.name] = schedule


def _encoded(settings: ScheduleSettings) -> bytes:
    return json.encode(settings.message(), order="deterministic")
