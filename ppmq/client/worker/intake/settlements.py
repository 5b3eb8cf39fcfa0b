"""This tells the daemon how jobs ended, and remembers what it could not tell for lack of a connection."""

import asyncio
import functools
from typing import NamedTuple

from ppmq.client.core.channel import Call, Reply
from ppmq.client.core.inbox import MessageRef
from ppmq.client.worker.daemon_connection import DaemonConnection
from ppmq.client.worker.job import Job
from ppmq.client.worker.logs import log
from ppmq.protocol.errors import Code, Refused

_MOST_UNSENT = 10_000
_LINGER_SECONDS = 0.005
_SHARED_FRAME_CHARACTERS = 4096  # An ack with more in its fields than this shares no frame with later ones.


class Settlement(NamedTuple):
    is_ack: bool
    fields: Reply | None  # These go into the frame. Those of an ack are mappings, so that acks can share one.


def ref_of(job: Job) -> MessageRef:
    return job.topic, job.epoch, job.offset


class Settlements:
    def __init__(self, daemon: DaemonConnection) -> None:
        self._daemon = daemon
        self.unsent: dict[MessageRef, Settlement] = {}  # The oldest comes first.
        self.lingering: dict[MessageRef, Settlement] = {}  # These acks wait for others to share their frame.
        self._timer: asyncio.TimerHandle | None = None

    def send(self, ref: MessageRef, settlement: Settlement, may_linger: bool = False) -> None:
        if not settlement.is_ack:
            self._nack(ref, settlement.fields or {})
            return
        self.lingering[ref] = settlement
        if not may_linger or (settlement.fields and len(repr(settlement.fields)) > _SHARED_FRAME_CHARACTERS):
            self.flush()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_LINGER_SECONDS, self.flush)

    def remember(self, ref: MessageRef, settlement: Settlement) -> None:
        self.unsent[ref] = settlement
        if len(self.unsent) > _MOST_UNSENT:
            del self.unsent[next(iter(self.unsent))]

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        acks, self.lingering, self._timer = self.lingering, {}, None
        frames: dict[tuple[str, str], Reply] = {}
        for (topic, epoch, offset), settlement in acks.items():
            if not self._daemon.channel.ready:
                self.remember((topic, epoch, offset), settlement)
            elif frame := frames.get((topic, epoch)):
                frame["acks"].append(offset)
                for name, values in (settlement.fields or {}).items():
                    frame[name] = {**frame.get(name, {}), **values}
            else:
                frames[topic, epoch] = {
                    "topic": topic,
                    "epoch": epoch,
                    "acks": [offset],
                    **(settlement.fields or {}),
                }
        for frame in frames.values():
            self._daemon.send(**frame)

    def give_back(self, ref: MessageRef) -> None:
        """Have a message that was not begun requeued, at the cost of no attempt."""
        self._nack(ref, {"postpone": True, "delay": "0s"})

    def _nack(self, ref: MessageRef, fields: Reply) -> None:
        frame = {"subscriber": self._daemon.subscriber, "topic": ref[0], "epoch": ref[1], "keys": [ref[2]]}
        if not fields.get("postpone"):
            self._daemon.send(command="NACK", **frame, **fields)
        elif self._daemon.channel.ready:
            on_done = functools.partial(self._on_postponed, ref, fields)
            self._daemon.channel.submit({"command": "NACK2", **frame, **fields}, False, on_done)
            self._daemon.driver.pump()

    def _on_postponed(self, ref: MessageRef, fields: Reply, call: Call) -> None:
        if isinstance(call.error, Refused) and call.error.code == Code.UNKNOWN_COMMAND:
            log.warning("the daemon is too old for postponing, so that costs an attempt; upgrade it")
            self._nack(ref, fields | {"postpone": False})
