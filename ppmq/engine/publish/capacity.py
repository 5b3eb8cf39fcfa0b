"""Whether a topic has room for a batch, under its MaxQueued and MaxBytes."""

from enum import IntEnum

from ppmq.engine.core import effort
from ppmq.engine.core.client import RoomCheck
from ppmq.engine.log.batch import Batch
from ppmq.engine.queue.queue import Queue
from ppmq.engine.queue.reference import DEAD
from ppmq.engine.topics.topic import Topic
from ppmq.protocol.errors import Code, Refused, quoted
from ppmq.protocol.frames import Message


class NoRoom(Refused):
    """The same publish may be accepted later."""


class NeverFits(NoRoom):
    """The batch alone is larger than a limit of its topic, so waiting will not help."""


class QueuesBehind(NoRoom):
    """Whether the batch fits depends on which queues take the messages that are still on their way."""


class CheckUnfinished(QueuesBehind):
    """One turn cannot count what each queue would gain. The check goes on when the frame is handled again."""


class Overflow(IntEnum):
    """How far a publish may pass MaxQueued and MaxBytes. Only one that cannot be told of a refusal may."""

    NEVER = 0
    WHEN_EMPTY = 1  # Without this, a frame that is larger than the limit would wait for ever.
    ALWAYS = 2


def check_topic_limits(topic: Topic, batch: Batch, overflow: Overflow, check: RoomCheck | None) -> None:
    """With a `check` to keep its progress in, this does no more than a turn's work in one call."""
    settings, is_unsure, known = topic.settings, False, _take_progress(check, batch)
    if limit := settings.max_queued:
        unqueued, spent = topic.unqueued_count(), 0
        for name, queue in topic.queues.items():
            size = queue.store.size() + topic.reserved
            if size + unqueued + len(batch.messages) <= limit or (overflow and not size + unqueued):
                continue
            count = known.get(queue.id)
            # A count from an earlier turn refuses nothing, since others may have stored those keys since.
            if count is None or (count and size + count > limit):
                if check and spent > effort.TURN:
                    check.digest, check.growths = hash(batch.encoded), known
                    raise CheckUnfinished(Code.QUEUE_FULL, "the check for room is not finished")
                spent += (cost := _growth_effort(queue) * len(batch.messages))
                queue.context.effort += cost
                count = known[queue.id] = _growth(queue, batch.messages)
            if count and size + unqueued + count > limit:
                if size + count <= limit:
                    is_unsure = True
                    continue
                raise (NeverFits if count > limit else NoRoom)(
                    Code.QUEUE_FULL,
                    f"subscriber {quoted(name)} has {size} messages of topic {quoted(topic.name)}, "
                    f"and MaxQueued is {limit}: no room for {count} more",
                )
    if limit := settings.max_bytes:
        if len(batch.messages) == 1 and batch.size_bytes > limit and not overflow:
            raise Refused(
                Code.TOO_LARGE,
                f"the message takes {batch.size_bytes} bytes, "
                f"and MaxBytes of topic {quoted(topic.name)} is {limit}",
            )
        if topic.log.state.size_bytes + topic.reserved_bytes + batch.size_bytes > limit:
            topic.log.reclaim()  # This frees what was acknowledged since the last commit.
        size = topic.log.state.size_bytes + topic.reserved_bytes
        if size + batch.size_bytes > limit and (size or not overflow):
            raise (NeverFits if batch.size_bytes > limit else NoRoom)(
                Code.QUEUE_FULL,
                f"topic {quoted(topic.name)} has {size} bytes, held by {topic.largest_holder()}, "
                f"and MaxBytes is {limit}: no room for {batch.size_bytes} more",
            )
    if is_unsure:
        raise QueuesBehind(
            Code.QUEUE_FULL,
            f"{topic.unqueued_count()} messages have yet to reach the queues of topic {quoted(topic.name)}, "
            f"and MaxQueued is {settings.max_queued}",
        )


def _take_progress(check: RoomCheck | None, batch: Batch) -> dict[int, int]:
    """Return what earlier turns have counted for this batch. It is kept only if the check stops again."""
    if not (check and check.growths):
        return {}
    known, check.growths = check.growths, {}
    return known if check.digest == hash(batch.encoded) else {}


def _growth_effort(queue: Queue) -> int:
    """Return what `_growth` costs for each message."""
    return effort.ORDERED_MESSAGE * len(queue.routes) + effort.KEYED_MESSAGE * queue.topic_settings.dedupe


def _growth(queue: Queue, messages: list[Message]) -> int:
    """Count what the queue would gain, which leaves out what it does not want and what replaces another."""
    wanted = [message for message in messages if queue.wants(message.route_key)]
    if not queue.topic_settings.dedupe:
        return len(wanted)
    olds = map(queue.store.by_key, {message.key for message in wanted if message.key})
    return sum(not message.key for message in wanted) + sum(not old or old.lane == DEAD for old in olds)
