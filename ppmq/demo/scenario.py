"""The scenario publishes jobs, kills the daemon halfway, and counts the results against the files."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import json

import ppmq
from ppmq.demo.files import Result, identity
from ppmq.demo.processes import Processes

WORKERS = 2
_URGENT_TYPES = (b".py", b".php", b".js", b".sh", b".pl", b".rb")
_REPEAT_EVERY = 3


@dataclass
class Counts:
    files: int
    published: int = 0
    urgent: int = 0
    replaced: int = 0
    left_at_kill: int = 0
    restart_seconds: float = 0.0
    acked: int = 0
    results: int = 0
    unreadable: int = 0
    bytes: int = 0
    doubled: int = 0
    missed: int = 0
    seconds: float = 0.0


def settings(file_count: int) -> dict[str, Any]:
    return {
        # A small folder gets small batches, or all of it would be done before the kill.
        "Subscribers": [
            {"Name": "scanner", "BatchSize": max(1, min(file_count // 50, 50))},
            {"Name": "collector"},
        ],
        "Topics": [
            {"Name": "scan", "Subscribers": ["scanner"], "Priorities": 2, "Dedupe": True},
            {"Name": "results", "Subscribers": ["collector"], "IdempotencyTTL": "168h"},
        ],
    }


class Scenario:
    def __init__(
        self, processes: Processes, folder: Path, files: list[bytes], say: Callable[[str], None]
    ) -> None:
        self.counts = Counts(len(files))
        self._processes = processes
        self._folder = folder
        self._files = files
        self._say = say
        self._awaited = set(map(identity, files))
        self._offset = 0  # This is the offset of the last result that was counted.

    def run(self, advance: Callable[[], None]) -> Counts:
        counts, began = self.counts, time.monotonic()
        self._say(f"Started a daemon (pid {self._start_daemon()}) in a temporary folder.")
        with ppmq.connect(self._processes.socket) as mq:
            counts.published = mq.publish_many("scan", self._jobs())
            counts.replaced = _scan_queue(mq)["replaced"]
            self._say(
                f"Published {counts.published:,} scan jobs; {counts.urgent:,} scripts go first. "
                f"Dedupe collapsed {counts.replaced:,} repeats."
            )
            results = mq.subscribe("results", "collector")
            for number in range(WORKERS):
                self._processes.start(
                    f"worker {number + 1}", "ppmq.demo.scanner", self._processes.socket, self._folder
                )
            self._collect(mq, results, advance, until=(counts.files + 1) // 2)
            self._kill_and_restart(mq)
            self._collect(mq, results, advance, until=None)
            counts.acked = _scan_queue(mq)["acked"]
        for number in range(WORKERS):
            self._processes.kill(f"worker {number + 1}")
        counts.missed, counts.seconds = len(self._awaited), round(time.monotonic() - began, 2)
        return counts

    def _jobs(self) -> Iterator[ppmq.Outgoing]:
        """Yield the jobs. Some files come twice, as they do from a file watcher that sees each write."""
        self.counts.urgent = sum(map(_is_urgent, self._files))
        for path in self._files + self._files[::_REPEAT_EVERY]:
            yield ppmq.Outgoing(path, key=identity(path), priority=0 if _is_urgent(path) else 1)

    def _start_daemon(self) -> int:
        pid = self._processes.start("daemon", "ppmq", "serve", "--config", self._processes.config)
        while True:
            try:
                with ppmq.connect(self._processes.socket, timeout=0.05) as probe:
                    probe.stats()
                return pid
            except ppmq.Unavailable:
                self._processes.check()

    def _kill_and_restart(self, mq: ppmq.Client) -> None:
        counts, jobs = self.counts, _scan_queue(mq)
        self._processes.kill("daemon")
        killed = time.monotonic()
        counts.left_at_kill = jobs["ready"] + jobs["in_flight"]
        self._say(
            f"Killed the daemon with SIGKILL while {WORKERS} workers were hashing: "
            f"{jobs['ready']:,} jobs were waiting, and {jobs['in_flight']:,} in flight."
        )
        pid = self._start_daemon()
        counts.restart_seconds = round(time.monotonic() - killed, 2)
        self._say(
            f"A new daemon (pid {pid}) answered {counts.restart_seconds} s later. The workers carry on."
        )

    def _collect(
        self, mq: ppmq.Client, results: ppmq.Subscription, advance: Callable[[], None], until: int | None
    ) -> None:
        """Count results up to `until`, or until the daemon has no job and no result left."""
        counts = self.counts
        while until is None or counts.results < until:
            message = results.get(timeout=0.1)
            if message is None:
                self._processes.check()
                queues = [q for topic in mq.stats()["topics"].values() for q in topic["subscribers"].values()]
                if not any(queue["ready"] + queue["in_flight"] for queue in queues):
                    return
                continue
            if message.offset > self._offset:  # An older offset is a redelivery, whose ack the kill lost.
                self._offset = message.offset
                self._count(message)
                advance()
            message.ack()

    def _count(self, message: ppmq.Message) -> None:
        counts, result = self.counts, json.decode(message.data, type=Result)
        counts.results += 1
        if message.idempotency_key in self._awaited:
            self._awaited.remove(message.idempotency_key)
            counts.bytes += result.bytes
            counts.unreadable += result.sha256 is None
        else:
            counts.doubled += 1


def _is_urgent(path: bytes) -> bool:
    return os.path.splitext(path)[1].lower() in _URGENT_TYPES


def _scan_queue(mq: ppmq.Client) -> dict[str, int]:
    return dict(mq.stats()["topics"]["scan"]["subscribers"]["scanner"])
