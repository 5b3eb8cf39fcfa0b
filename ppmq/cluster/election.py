"""Each node keeps a key in etcd alive, and the one with the oldest key leads.

That only says who should lead: the store's fence is what keeps two from writing. So while etcd does not
answer, every node goes on with what it last knew. This has a thread of its own, so that a long turn of the
engine does not cost the lease.
"""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from msgspec import Struct, structs

from ppmq.cluster.etcd import Entry, Etcd, EtcdFailed, EtcdFull
from ppmq.config.cluster import ClusterSettings
from ppmq.daemon.logs import log

_RETRY_S, _LONGEST_RETRY_S = 0.1, 0.5
_FULL_RETRY_S = 1.0
_LEAVING_S = 2.0
_NOTE_S = 60.0  # The count of commits is written to etcd only this often, since etcd keeps every revision.


class Member(Struct, frozen=True):
    name: str
    address: str
    lease: int  # A node gets a new lease each time that it joins.
    ours: bool


class View(Struct, frozen=True):
    members: tuple[Member, ...] = ()  # The first is the leader, and the rest are in line to follow it.
    confirmed: int = 0  # This is the store's count of commits, as a leader last wrote it to etcd.
    # While this is set, the other fields may be out of date.
    etcd_error: str | None = "etcd has not answered yet"

    def leader(self) -> Member | None:
        return self.members[0] if self.members else None


class Election:
    def __init__(
        self, settings: ClusterSettings, on_view: Callable[[View], None], fail: Callable[[Exception], None]
    ) -> None:
        """`on_view` and `fail` are called on the caller's loop. A bad setting raises ConfigError."""
        self._settings, self._on_view, self._fail = settings, on_view, fail
        self._etcd = Etcd(settings)
        self._folder = f"/ppmq/{settings.name}"
        self._daemon_loop, self._loop = asyncio.get_running_loop(), asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._work, name="ppmq-election", daemon=True)
        self._changed, self._stopping = asyncio.Event(), asyncio.Event()
        self._view = View()
        self.confirmed = 0  # The leader keeps this count of commits up to date.
        self._lease = self._given_up = 0
        self._renew_s = self._note_s = self._check_s = 0.0
        self._full: str | None = None  # This is set while etcd is at its quota.

    def start(self) -> None:
        self._thread.start()

    def resign(self, member: Member) -> None:
        """Give up that membership, and join again at the back."""
        self._given_up = member.lease
        self._wake(self._changed)

    def leave(self) -> None:
        """Leave the cluster without waiting for the lease to run out. This blocks for a moment."""
        if self._thread.is_alive():
            self._wake(self._stopping)
            self._thread.join(2 * _LEAVING_S)

    def _wake(self, event: asyncio.Event) -> None:
        with suppress(RuntimeError):  # The loop is closed if the thread has failed, which it has reported.
            self._loop.call_soon_threadsafe(event.set)

    def _work(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._run())
        except Exception as error:
            self._daemon_loop.call_soon_threadsafe(self._fail, error)

    async def _run(self) -> None:
        async with self._etcd.session():
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._campaign()), group.create_task(self._listen())]
                await self._stopping.wait()
                for task in tasks:
                    task.cancel()
            with suppress(TimeoutError):
                async with asyncio.timeout(_LEAVING_S):
                    for _ in range(self._etcd.size):
                        with suppress(EtcdFailed):
                            await self._step_down()

    async def _campaign(self) -> None:
        failures = 0
        while True:
            self._changed.clear()
            try:
                with self._noting_quota():
                    await self._keep_lease()
                self._publish_view(await self._fetch_view())
                with self._noting_quota():
                    await self._check_room()
                    if self._loop.time() >= self._note_s:
                        await self._note_commits()
                self._publish_view(structs.replace(self._view, etcd_error=self._full))
            except EtcdFailed as failure:
                failures += 1
                if failures == self._etcd.size + 1:
                    # Each member of etcd has failed, with one more try for a stale login.
                    log.warning("%s; the lead stays where it is until etcd answers", failure)
                    self._publish_view(structs.replace(self._view, etcd_error=str(failure)))
                await asyncio.sleep(min(_RETRY_S * (failures // self._etcd.size), _LONGEST_RETRY_S))
                continue
            if failures > self._etcd.size:
                log.info("etcd answers again")
            failures = 0
            wake_s = self._renew_s if self._lease else self._loop.time() + _FULL_RETRY_S
            with suppress(TimeoutError):
                async with asyncio.timeout_at(wake_s):
                    await self._changed.wait()

    @contextmanager
    def _noting_quota(self) -> Iterator[None]:
        """Go on after a write that a full etcd refuses, since it still says who leads."""
        try:
            yield
        except EtcdFull as full:
            if not self._full:
                log.error("%s. Until then no node can join", full)
            self._full = str(full)

    async def _check_room(self) -> None:
        """A member seldom writes, so it asks once in each lease whether it could."""
        if self._full or self._loop.time() >= self._check_s:
            await self._etcd.check_room(f"{self._folder}/probe")
            if self._full:
                log.info("etcd has room again")
            self._full, self._check_s = None, self._loop.time() + self._settings.lease_s

    async def _listen(self) -> None:
        """Watch etcd, to learn of changes sooner. Each renewal of the lease fetches them too."""
        while True:
            await self._etcd.watch(self._folder, self._changed.set)
            await asyncio.sleep(2 * _RETRY_S)

    async def _keep_lease(self) -> None:
        if self._lease == self._given_up:
            await self._step_down()
        now_s, lease_s = self._loop.time(), self._settings.lease_s
        if self._lease and now_s < self._renew_s - 0.01:
            return
        if self._lease and not await self._etcd.renew(self._lease):
            log.warning("our lease in etcd has run out; joining again")
            self._lease = 0
        self._lease = self._lease or await self._etcd.grant(lease_s)
        self._renew_s = now_s + lease_s / 3

    async def _step_down(self) -> None:
        if self._lease:
            with self._noting_quota():
                await self._note_commits()
            await self._etcd.revoke(self._lease)
            self._lease = 0

    async def _note_commits(self) -> None:
        if self.confirmed > self._view.confirmed:
            await self._etcd.put(f"{self._folder}/confirmed", str(self.confirmed))
            self._note_s = self._loop.time() + _NOTE_S

    async def _fetch_view(self) -> View:
        settings = self._settings
        view = self._read(await self._etcd.entries(self._folder))
        if self._lease and all(member.name != settings.node for member in view.members):
            with self._noting_quota():
                key = f"{self._folder}/nodes/{settings.node}"
                await self._etcd.create(key, settings.advertise, self._lease)
                view = self._read(await self._etcd.entries(self._folder))
        for other in view.members:
            if other.name == settings.node and not other.ours and other not in self._view.members:
                log.warning(
                    "a node at %r has our name, %s: waiting for it to leave, or for its lease to run out",
                    other.address,
                    other.name,
                )
        return view

    def _read(self, entries: list[Entry]) -> View:
        members, confirmed = [], 0
        for entry in entries:
            kind, _, name = entry.key.decode(errors="replace")[len(self._folder) + 1 :].partition("/")
            if kind == "nodes" and entry.lease:
                address = entry.value.decode(errors="replace")
                members.append(Member(name, address, entry.lease, entry.lease == self._lease))
            elif kind == "confirmed" and entry.value.isdigit() and len(entry.value) < 19:
                confirmed = int(entry.value)
        return View(tuple(members), confirmed, self._full)

    def _publish_view(self, view: View) -> None:
        if view != self._view:
            self._view = view
            self._daemon_loop.call_soon_threadsafe(self._on_view, view)
