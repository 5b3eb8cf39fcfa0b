"""Rebuilds a log from its sound records, and counts the messages that it has lost."""

from collections import defaultdict
from secrets import token_hex

from ppmq.backup.salvage.fan_out import FanOut
from ppmq.backup.salvage.holders import Holders, LostQueue
from ppmq.backup.salvage.queues import QueueRebuild
from ppmq.backup.salvage.rebuild import Rebuild
from ppmq.backup.salvage.records import Records, mask_from
from ppmq.backup.salvage.tail import Tail
from ppmq.engine.core import keys
from ppmq.engine.core.bitmaps import PAGE, PAGE_BITS, mask_of, spans
from ppmq.engine.log.log import LogState
from ppmq.engine.log.record import Record

SESSIONS_LOG = "$sessions"  # The report gives this name to the log that all MQTT sessions share.


def rebuild_log(
    rebuild: Rebuild, log_id: int, name: str, queues: list[QueueRebuild], lost_queue: LostQueue | None
) -> LogState:
    """`lost_queue` is None for the log of MQTT's sessions, which has no fan-out and no cursors."""
    report, records = rebuild.report, Records(rebuild, log_id)
    stored = rebuild.load(records.prefix + keys.STATE, LogState)
    state = stored or LogState(token_hex(6), has_calls=True)
    # Records beyond the state were written ahead of it, unless damage has cost a later state.
    is_current = stored is not None and (records.last_offset <= state.last_offset or not report.damage)
    stated = state.fan_out or (state.last_offset + 1, 0)
    state.last_offset = max(state.last_offset, records.last_offset)
    if not (lost_queue and (queues or lost_queue.is_found or state.fan_out)):
        stated = (state.last_offset + 1, 0)
    fan_out = FanOut(records, queues, stated, is_current)
    state.fan_out = fan_out.remaining(state.last_offset)
    tail = Tail(rebuild, name, records, state)
    holders = Holders(records, queues, fan_out, lost_queue, tail.start() is not None)
    holders.run()
    lost = _count_lost(rebuild, records, queues, state, is_current, tail.start())
    if lost := lost + (0 if lost_queue else holders.unclaimed):
        report.lost[name] += lost
    guessed = records.count_present(fan_out.offset, state.last_offset + 1) if fan_out.is_guessed else 0
    if requeued := holders.requeued + guessed:
        report.requeued[name] += requeued
    if lost_queue:
        tail.adopt_strays()
    tail.keep()
    records.write_index()
    state.size_bytes, state.first_page, state.gc_pages = (
        records.size_bytes,
        min(records.pages, default=0),
        None,
    )
    rebuild.put(records.prefix + keys.STATE, state)
    return state


def _count_lost(
    rebuild: Rebuild,
    records: Records,
    queues: list[QueueRebuild],
    state: LogState,
    is_current: bool,
    tail_start: int | None,
) -> int:
    """Count the messages that something still names, and that were not found."""
    wanted = defaultdict[int, int](int)
    for _, record in rebuild.unverified(records.prefix + keys.RECORDS, Record):
        is_news = record.first > state.last_offset or not is_current
        if is_news and 0 < record.first <= state.last_offset + (1 << 20) and 0 < record.count <= PAGE:
            wanted[record.first >> PAGE_BITS] |= mask_of(record.present()) % (1 << PAGE)
    for queue in queues:
        for page, mask in queue.held.items():
            wanted[page] |= mask
    for page, index in records.old_indexes():
        wanted[page] |= index.held() | index.starts & mask_from(page, state.last_offset + 1)
    start = state.contiguous_from if is_current else tail_start or 0
    for page, mask in spans(start, state.last_offset + 1 - start) if 0 < start <= state.last_offset else ():
        wanted[page] |= mask
    for page, index in records.old_indexes():
        if wanted[page] & ~records.present.get(page, 0):
            wanted[page] &= ~records.deleted(page, index)
    return sum((mask & ~records.present.get(page, 0)).bit_count() for page, mask in wanted.items())
