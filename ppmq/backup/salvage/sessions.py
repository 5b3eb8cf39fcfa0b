"""Rebuilds MQTT's sessions. A message that a session's queue has lost is not given back to it."""

from ppmq.backup.salvage.logs import SESSIONS_LOG, rebuild_log
from ppmq.backup.salvage.queues import LOST, QueueRebuild
from ppmq.backup.salvage.rebuild import Rebuild
from ppmq.engine.core import keys
from ppmq.engine.core.bitmaps import PAGE_BITS, members, single
from ppmq.engine.log.record import Record
from ppmq.engine.mqtt_sessions.queue import Window
from ppmq.engine.mqtt_sessions.routing_step import Run
from ppmq.engine.mqtt_sessions.session import SessionEntry, Subscription
from ppmq.engine.mqtt_sessions.session_log import SessionsState
from ppmq.engine.queue.reference import fresh_lane, retry_lane

_IN_FLIGHT, _AT_LEAST_ONCE = retry_lane(0), fresh_lane(1)


class _SessionQueue(QueueRebuild):
    """A message stays in flight only if its packet id was found too. Any other is sent anew."""

    def __init__(self, rebuild: Rebuild, queue_id: int) -> None:
        self._window = rebuild.load(keys.owned(queue_id) + keys.WINDOW, Window) or Window()
        self._numbered = {flight >> 2 for flight in self._window.in_flight.values()}
        super().__init__(rebuild, queue_id, [])

    def finish(self) -> int:
        window = self._window
        for packet_id, flight in list(window.in_flight.items()):
            page, bit = single(flight >> 2)
            if flight >> 2 and not self.lanes.get((_IN_FLIGHT, page), 0) & bit:
                del window.in_flight[packet_id]
                window.expiring.pop(packet_id, None)
        self._rebuild.put(self.prefix + keys.WINDOW, window)
        self.state.size_bytes = 0
        return super().finish()

    def _lane_for(self, lane: int, offset: int) -> int:
        return _AT_LEAST_ONCE if lane == _IN_FLIGHT and offset not in self._numbered else lane

    def _add_plain(self, lane: int, page: int, mask: int) -> None:
        if lane != _IN_FLIGHT:
            super()._add_plain(lane, page, mask)
            return
        for offset in members(mask, page << PAGE_BITS):
            super()._add_plain(self._lane_for(lane, offset), *single(offset))


def rebuild_sessions(rebuild: Rebuild, log_id: int) -> set[int]:
    """Return the ids that the sessions have, or had."""
    state = rebuild.load(keys.SESSIONS_STATE, SessionsState) or SessionsState(log_id)
    ids, queues = {keys.number(key) for key, _ in rebuild.items(keys.ENDED)} | {state.log_id}, []
    for client_id, entry in rebuild.values(keys.SESSIONS, SessionEntry):
        if entry.queue_id in ids:
            entry.queue_id = 0
        elif entry.queue_id:
            ids.add(entry.queue_id)
            queues.append(_SessionQueue(rebuild, entry.queue_id))
        rebuild.put(keys.SESSIONS + client_id, entry)
    for key, _ in rebuild.values(keys.SUBSCRIPTIONS, Subscription):
        if rebuild.has(keys.SESSIONS + key.partition(b"\0")[0]):
            rebuild.keep(keys.SUBSCRIPTIONS + key)
    if state.routed_to and (under_way := rebuild.load(keys.UNROUTED, list[Run])):
        rebuild.put(keys.UNROUTED, under_way)
    else:
        state.routed_to = SessionsState().routed_to
    state.unrouted_from = state.unrouted_to = 0
    for _, run in rebuild.values(keys.UNROUTED, Run):
        rebuild.put(keys.UNROUTED + keys.u64(state.unrouted_to), run)
        state.unrouted_to += 1
    if state.log_id:
        rebuild_log(rebuild, state.log_id, SESSIONS_LOG, list(queues), None)
    known = sum(queue.finish() for queue in queues) + state.acked + state.expired + sum(state.drops.values())
    if state.enqueued > known:
        state.drops[LOST] = state.drops.get(LOST, 0) + state.enqueued - known
    # The queues count bytes afresh, from the next message on.
    state.enqueued, state.sized_from = max(state.enqueued, known), 0
    rebuild.put(keys.SESSIONS_STATE, state)
    return ids - {0}


def is_sessions_record(record: Record) -> bool:
    """Say whether a record is of the sessions' log, whose lines are arrays."""
    return record.stored.lstrip(b"\n").startswith(b"[")
