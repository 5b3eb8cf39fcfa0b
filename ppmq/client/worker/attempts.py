"""An attempt at a job is one call of the handler. An idempotent worker holds a claim around the call."""

import asyncio
import contextlib

from ppmq.client.aio.waiting import wait_for_event
from ppmq.client.core.commands import unique_name
from ppmq.client.times import seconds
from ppmq.client.worker.claims import Claims, DaemonClaims, State, StoredClaims
from ppmq.client.worker.daemon_connection import DaemonConnection
from ppmq.client.worker.job import Job
from ppmq.client.worker.launch import Launcher
from ppmq.client.worker.logs import describe_job, log, log_failure
from ppmq.client.worker.outcomes import Failed, Outcome, Returned
from ppmq.client.worker.process.child import ChildCall
from ppmq.protocol.errors import Error, Refused

_FINISH_PAUSE_SECONDS = 1.0
_REPORT_SECONDS = 10.0


class Attempts:
    def __init__(self, launcher: Launcher, daemon: DaemonConnection) -> None:
        self._pool = launcher.pool()
        self._name = unique_name()
        self._claims: Claims | None = None
        if settings := launcher.application.config.idempotent:
            if settings.store is None:
                self._claims = DaemonClaims(settings, daemon)
            else:
                self._claims = StoredClaims(settings, launcher.pool(runs_jobs=False))
            self._renew_seconds = seconds(settings.lease) / 3
        self.is_stopping = False

    async def make(self, job: Job, call: ChildCall, is_async: bool) -> Outcome | None:
        """Make one attempt. Return None if the job's id cannot be claimed now, which counts as no attempt."""
        if (claims := self._claims) is None:
            return await self._run(call, is_async)
        # The holder is the same for each delivery, so a lease whose reply was lost does not lock out its own
        # holder.
        holder = f"{self._name}:{job.epoch}:{job.offset}"
        state = await self._acquire(claims, job, holder)
        if state != "acquired":
            return Returned(None) if state == "done" else None
        ended = asyncio.Event()
        renewing = asyncio.create_task(self._renew(claims, job, holder, ended))
        outcome: Outcome | None = None
        try:
            outcome = await self._run(call, is_async)
        finally:
            ended.set()
            if outcome is None:
                renewing.cancel()
        await renewing  # A renewal that came after the release would claim the id again.
        if isinstance(outcome, Failed):
            await self._release(claims, job, holder)
        else:
            await self._finish(claims, job, holder)
        return outcome

    async def report(self, job: Job, failure: Failed, is_async: bool) -> None:
        """Have a child log a failure and tell the hooks, so that they cannot hold up the supervisor."""
        with contextlib.suppress(Error):
            call = ChildCall("report", (job, failure), _REPORT_SECONDS)
            if isinstance(await self._pool.run(call, is_async), Returned):
                return
        log_failure(job, failure, failure.as_error())

    async def close(self) -> None:
        await self._pool.close()
        if self._claims:
            await self._claims.close()

    async def _run(self, call: ChildCall, is_async: bool) -> Outcome:
        outcome = await self._pool.run(call, is_async)
        if isinstance(outcome, Failed) and outcome.not_an_attempt_reason == "lost output":
            return await self._pool.run(call, is_async)  # The output is now discarded.
        return outcome

    async def _acquire(self, claims: Claims, job: Job, holder: str) -> State | None:
        try:
            return await claims.acquire(job, holder)
        except Error as error:
            log.warning("cannot acquire the id of %s: %s", describe_job(job), error)
            return None

    async def _renew(self, claims: Claims, job: Job, holder: str, ended: asyncio.Event) -> None:
        while not await wait_for_event(ended, self._renew_seconds):
            if await self._acquire(claims, job, holder) in ("busy", "done"):
                log.warning("the lease of %s ran out, and another worker took its id", describe_job(job))
                return

    async def _release(self, claims: Claims, job: Job, holder: str) -> None:
        try:
            await claims.release(job, holder)
        except Error as error:
            log.warning("the id of %s stays taken until its lease runs out: %s", describe_job(job), error)

    async def _finish(self, claims: Claims, job: Job, holder: str) -> None:
        """Mark the id as done. The work is complete, so keep trying while the daemon or the store is down."""
        while True:
            try:
                return await claims.finish(job, holder)
            except Error as error:
                log.warning("cannot mark the id of %s as done: %s", describe_job(job), error)
                if self.is_stopping or isinstance(error, Refused):
                    return None
            await asyncio.sleep(_FINISH_PAUSE_SECONDS)
