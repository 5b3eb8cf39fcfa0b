"""The daemon's core on a simulated event loop, sockets and disk: it starts, runs, fails and is killed."""

import asyncio
import logging
import secrets
from collections import Counter
from contextlib import ExitStack, contextmanager
from random import Random
from types import SimpleNamespace
from unittest.mock import patch

from msgspec import structs

from ppmq.backup.verifying import verify
from ppmq.daemon import engine_loop, fair_share
from ppmq.daemon.auth.authenticator import Authenticator
from ppmq.daemon.engine_loop import EngineLoop
from ppmq.daemon.listening_clock import ListeningClock
from ppmq.daemon.native import connection, request_stream
from ppmq.daemon.net import socket_layer
from ppmq.daemon.net.base_connection import Connections
from ppmq.daemon.net.buffer_budget import BufferBudget
from ppmq.engine.core import effort
from ppmq.engine.core.write_batch import WriteBatch
from ppmq.engine.engine import Engine
from ppmq.engine.queue.dedupe import index_buffer, replacement_cache
from ppmq.protocol.limits import KIB, MIB, Limits
from ppmq.storage.interface import StoreFailed, StoreUnusable
from ppmq.storage.leveldb import journal, journaled_store
from ppmq.storage.memory import MemoryStore
from tests.engine.harness import HandClock, Host
from tests.simulation import buffers
from tests.simulation.config import settings
from tests.simulation.disk import FILE_CALLS, Disk, InlineSyncThread, Killed
from tests.simulation.event_loop import EventLoop, InlineExecutor
from tests.simulation.peer import Peer, ignore
from tests.simulation.store import CheckedStore, History, Level
from tests.simulation.transport import SOCKET_CALLS

_MOST_PASSES = 3000  # Whatever needs more passes of the event loop than this counts as stuck.
_PATIENCE_S = 20


class _EngineLoop(EngineLoop):
    def _discard_engine(self, error):
        """The daemon would log any other error and reload, which would hide it."""
        if not isinstance(error, StoreFailed):
            raise error
        if self.engine:
            self.simulator.events["failures"] += 1
            self.simulator.lose_engine()
        super()._discard_engine(error)


class Simulator:
    def __init__(self, seed):
        self.random, self.clock, self.events = Random(seed), HandClock(), Counter()
        self.disk = Disk(self.random, self.clock, self.events)
        self._level, self._history = Level(self.disk), History()
        self._limits = Limits(
            frame_bytes=160 * KIB,
            buffered_bytes=self.random.choice([256 * KIB, 256 * KIB, MIB, 32 * MIB]),
            frame_time_ns=10 * 10**9,
            session_bytes=self.random.choice([None, None, 64 * KIB]),
        )
        self.settings = settings()
        self.peers = []
        self.generation = 0  # This counts the engines that were lost.
        self.on_lost_engine = []
        self.checksum = 0  # This covers every byte that the daemon has sent.
        self.pass_began_ns = 0  # This is on the wall clock.
        self.redoable = {}  # The engine wrote this during its last sync.
        self.last_ahead_commit = None  # This numbers the present engine's last commit of records alone.

    @property
    def engine(self):
        return self.engine_loop.engine

    @contextmanager
    def installed(self):
        """Put the simulated parts in the place of the real ones, and shrink sizes so that bounds are met."""
        choice, names = self.random.choice, Random(self.random.random())
        half_bytes = choice([2 * KIB, 8 * KIB, 64 * KIB])
        turn, slice_ = choice([(150, 100), (effort.TURN, effort.SLICE)])
        replacements = {
            asyncio: {"get_running_loop": lambda: self.loop},
            secrets: {"token_hex": lambda size: names.randbytes(size).hex()},
            engine_loop: {"ThreadPoolExecutor": InlineExecutor},
            Engine: {"_adopt": self._noting_writes(Engine._adopt)},
            WriteBatch: {"commit_ahead": self._noting_commit(WriteBatch.commit_ahead)},
            fair_share: {"HALF_BYTES": choice([300, 20 * KIB, fair_share.HALF_BYTES])},
            request_stream: {"monotonic": lambda: self.loop.time() + names.random() / 100},
            socket_layer: {"os": SOCKET_CALLS},
            connection: {
                "os": SOCKET_CALLS,
                "_TURN_FRAMES": choice([2, connection._TURN_FRAMES]),
                "_UNREAD_REPLY_BYTES": 8 * KIB,
                "_LAG_BYTES": 8 * KIB,
            },
            effort: {
                "TURN": turn,
                "SLICE": slice_,
                "DURING_SYNC": choice([0, effort.DURING_SYNC]),
                "REDO": choice([200, effort.REDO]),
            },
            index_buffer: {
                "_MOST_WEIGHT": choice([20, 300, index_buffer._MOST_WEIGHT]),
                "_RUN_WEIGHT": 8,
                "_SPARSE_FROM": 30,
            },
            replacement_cache: {"_LEAST_POSITIONS": choice([0, replacement_cache._LEAST_POSITIONS])},
            journal: {
                "os": FILE_CALLS,
                "sync": Disk.sync_folder,
                "SyncThread": lambda file: InlineSyncThread(names, file),
                "HALF_BYTES": half_bytes,
                "SIZE_BYTES": 2 * half_bytes,
            },
            journaled_store: {
                "os": SimpleNamespace(urandom=names.randbytes),
                "_ENTRY_BYTES": half_bytes * 3 // 4,
                "_BULK_BYTES": half_bytes // 3,
                "_BULK_KEYS": 16,
            },
        }
        with ExitStack() as patches:
            for module, values in replacements.items():
                patches.enter_context(patch.multiple(module, **values))
            patches.enter_context(patch.object(logging.getLogger("ppmq"), "disabled", True))
            yield

    def _noting_writes(self, work):
        def noting(engine):
            work(engine)
            self.redoable = dict(engine.writes.pending)
            self.events["work during syncs"] += 1

        return noting

    def _noting_commit(self, commit):
        def noting(writes, during_sync):
            commit(writes, during_sync)
            self.last_ahead_commit = writes.commits
            self.events["commits of records alone"] += 1

        return noting

    # These methods start and end the process.

    def start(self):
        """Try until the store opens and the engine loads, which may itself fail or be killed."""
        config = structs.replace(self.settings, limits=self._limits)
        while True:
            self.loop = EventLoop(self.clock)
            try:
                store = CheckedStore(self._level, self._history)
                self.engine_loop = _EngineLoop(store, config, Host(), ignore, ListeningClock(self.clock))
                break
            except (StoreFailed, StoreUnusable, Killed) as fault:
                if isinstance(fault, StoreUnusable) and not isinstance(
                    fault.__cause__, OSError | StoreFailed
                ):
                    raise
                self._end_process()
        self.engine_loop.simulator = self
        authenticator = Authenticator(structs.replace(config, mqtt=()))
        self.connections = Connections(self.engine_loop, BufferBudget(self._limits), authenticator)
        self._ticked_s = self.engine_loop.clock.now_s()
        self.loop.call_later(1, self._tick)

    def restart(self):
        self.events["kills"] += 1
        self._end_process()
        peers, self.peers = self.peers, []
        self.lose_engine()
        for peer in peers:
            peer.give_up()
        self.start()

    def lose_engine(self):
        self.generation, self.last_ahead_commit = self.generation + 1, None
        for callback in self.on_lost_engine:
            callback()
        if self.random.random() < 0.15:
            self.audit()

    def audit(self):
        """Run `ppmq verify` on what is confirmed. Each opening of the store is compared with that."""
        copy = MemoryStore()
        copy._pairs.update(self._history.confirmed)
        assert not (findings := verify(copy).findings), findings

    def _end_process(self):
        self._level.lose_process()
        if self.random.random() < 0.5:
            self.events["power cuts"] += 1
            self.disk.cut_power()

    def _tick(self):
        """This is what the server does once a second."""
        if (now_s := self.engine_loop.clock.now_s()) - self._ticked_s >= 0.95:
            self._ticked_s = now_s
            self.connections.budget.tick()
        self.engine_loop.retry_waiting()
        self.loop.call_later(1, self._tick)

    # These methods let it run.

    def take_time(self):
        """Now and then one connection's frames take up a half of the turn, or more than both."""
        if self.disk.failure_rate and self.random.random() < 0.02:
            self.clock.tick(self.random.choice([0.021, 0.05]))

    def run_once(self):
        """Make one pass of the event loop, and return whether another would have anything to do."""
        self.pass_began_ns, moved = self.clock.time_ns(), False
        try:
            for peer in self.peers:
                moved |= peer.transport.poll()
            self.loop.run_once()
            self.disk.background()
        except Killed:
            self.restart()
            return True
        for peer in [peer for peer in self.peers if peer.transport.is_lost and peer.is_finished()]:
            self.peers.remove(peer)
            peer.finish()
        return moved or not self.loop.idle_s()

    def settle(self):
        """Run until only time could change anything."""
        for _ in range(_MOST_PASSES):
            if not self.run_once() and not self.run_once():  # The last turn may have written something.
                buffers.check_counts(self)
                return
        raise AssertionError("the daemon never comes to rest")

    def until(self, condition, what):
        deadline_s = self.loop.time() + _PATIENCE_S
        self.settle()
        while not condition():
            assert self.loop.time() < deadline_s, f"with no faults, it waits for ever for {what}"
            self.clock.tick(self.loop.idle_s())
            self.settle()

    def connect(self, hear=ignore):
        self.peers.append(Peer(self, hear))
        return self.peers[-1]

    def ask(self, **fields):
        """Return the reply to a command that must succeed. Call this only while nothing fails."""
        return self.ask_all([fields])[0]

    def ask_all(self, frames):
        replies, peer = [], self.connect()
        for fields in frames:
            peer.tell(replies.append, **fields)
        peer.half_close()
        self.until(lambda: peer not in self.peers, frames[0])
        assert all(isinstance(reply, dict) for reply in replies), replies
        return replies
