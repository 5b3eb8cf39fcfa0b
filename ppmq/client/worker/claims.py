"""An idempotent worker claims each message's id, so that it handles each id once."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from ppmq.client.times import Duration, duration_text, seconds
from ppmq.client.worker.daemon_connection import DaemonConnection
from ppmq.client.worker.job import Job, sendable_seconds
from ppmq.client.worker.outcomes import Failed
from ppmq.client.worker.process.child import ChildCall
from ppmq.client.worker.process.pool import Pool
from ppmq.protocol.errors import Code, Error, Refused

State = Literal["acquired", "busy", "done"]

_STORE_METHODS = ("acquire", "finish", "release")
_STORE_SECONDS = 10.0


class ClaimStore(Protocol):
    """Each call must be atomic among all workers, and safe to repeat. The methods may be async."""

    def acquire(self, id: str, holder: str, lease_seconds: float) -> State | Awaitable[State]:
        """Take or renew a lease on the id, unless it is done or another holder's lease is still running."""

    def finish(self, id: str, holder: str, remember_seconds: float) -> object:
        """Mark the id as done, and remember that for at least `remember_seconds`."""

    def release(self, id: str, holder: str) -> object:
        """Free the id, if this holder has it."""


@dataclass(frozen=True, kw_only=True)
class Idempotent:
    """These settings make a worker handle each id once.

    `is_done(job)` is called once the id is acquired. It finds work that a crash kept from being marked as
    done.
    """

    is_done: Callable[[Job], bool | Awaitable[bool]] | None = None
    store: ClaimStore | None = None
    lease: Duration = 30
    remember: Duration = "24h"

    def __post_init__(self) -> None:
        if min(sendable_seconds(self.lease), sendable_seconds(self.remember)) < 0.001:
            raise Refused(Code.INVALID, "lease and remember must be a millisecond or more")
        if self.is_done is not None and not callable(self.is_done):
            raise Refused(Code.INVALID, "is_done must be a function of the job")
        for method in _STORE_METHODS:
            if self.store is not None and not callable(getattr(self.store, method, None)):
                raise Refused(Code.INVALID, f"the store has no method {method}; see ppmq.ClaimStore")


class Claims(Protocol):
    """The supervisor uses claims through this. Each call raises an Error if its outcome is unknown."""

    async def acquire(self, job: Job, holder: str) -> State: ...

    async def finish(self, job: Job, holder: str) -> None: ...

    async def release(self, job: Job, holder: str) -> None: ...

    async def close(self) -> None: ...


class DaemonClaims:
    def __init__(self, settings: Idempotent, daemon: DaemonConnection) -> None:
        self._lease, self._remember = duration_text(settings.lease), duration_text(settings.remember)
        self._daemon = daemon

    async def acquire(self, job: Job, holder: str) -> State:
        reply = await self._daemon.request(
            "ACQUIRE", topic=job.topic, claim=job.id, holder=holder, ttl=self._lease
        )
        state: State = reply["state"]
        return state

    async def finish(self, job: Job, holder: str) -> None:
        ack = {"epoch": job.epoch, "acks": [job.offset]}
        await self._daemon.request(
            "FINISH", topic=job.topic, claim=job.id, holder=holder, ttl=self._remember, **ack
        )

    async def release(self, job: Job, holder: str) -> None:
        await self._daemon.request("RELEASE", topic=job.topic, claim=job.id, holder=holder)

    async def close(self) -> None:
        """Do nothing, because the connection belongs to the supervisor."""


class StoredClaims:
    """The program's store gets a process of its own, so it neither stalls the worker nor dies with a job."""

    def __init__(self, settings: Idempotent, pool: Pool) -> None:
        self._lease_seconds, self._remember_seconds = seconds(settings.lease), seconds(settings.remember)
        self._pool = pool
        self._lock = asyncio.Lock()

    async def acquire(self, job: Job, holder: str) -> State:
        answer = await self._call("acquire", job.id, holder, self._lease_seconds)
        for state in ("acquired", "busy", "done"):
            if answer == state:
                return state
        raise Error('the store\'s acquire must return "acquired", "busy" or "done"')

    async def finish(self, job: Job, holder: str) -> None:
        await self._call("finish", job.id, holder, self._remember_seconds)

    async def release(self, job: Job, holder: str) -> None:
        await self._call("release", job.id, holder)

    async def close(self) -> None:
        await self._pool.close()

    async def _call(self, method: str, *arguments: object) -> object:
        async with self._lock:
            outcome = await self._pool.run(ChildCall("use_store", (method, *arguments), _STORE_SECONDS))
        if isinstance(outcome, Failed):
            raise Error(f"the store's {method} failed: {outcome.summary}")
        return outcome.value
