"""Tasks run in a real worker, in the order of their keys. Each call ends with its result, and keeps it."""

import subprocess
import sys
import time
from collections import deque
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import ClassVar

import ppmq
from tests.load import task_worker
from tests.load.target import PATIENCE_S
from tests.load.work import QueueWork

_ORDER_KEYS = 8
_BACKLOG = 40
_ASKED_AGAIN_AFTER = 100  # A result is read once more after this many others, with faults in between.


class Tasks(QueueWork):
    TOPIC: ClassVar = {"Name": task_worker.QUEUE, "Subscribers": [task_worker.QUEUE]}

    def set_up(self):
        self._scratch = TemporaryDirectory()
        self._folder = Path(self._scratch.name)
        _, self._square = task_worker.define(self.target.address, PATIENCE_S)
        self._open = deque()  # Each entry is a number, and its call.
        self._enqueued = 0
        with (self._folder / "log").open("w") as log:
            command = [sys.executable, task_worker.__file__, self.target.address]
            self._worker = subprocess.Popen(command, cwd=self._folder, stderr=log)

    def publishers(self):
        return [self._enqueue]

    def readers(self):
        return [self._await_results, self._watch_worker]

    def is_drained(self):
        return self.steps == self._enqueued

    def check(self):
        runs = [*map(int, (self._folder / "runs").read_text().split())]
        for key in range(_ORDER_KEYS):
            numbers = [number for number in runs if number % _ORDER_KEYS == key]
            assert numbers == sorted(numbers), "a call ran after a later one of its order key"
        counts = self.counts()
        assert counts["acked"] == counts["enqueued"] == self._enqueued, "a call was lost or doubled"

    def summary(self):
        return f"{self._enqueued:,} calls of tasks"

    def close(self):
        self._worker.kill()
        self._worker.wait()
        self._scratch.cleanup()

    def _enqueue(self):
        for _ in self.target.rounds(lambda: len(self._open) > _BACKLOG):
            number = self._enqueued + 1
            try:
                call = self._square.using(order_key=str(number % _ORDER_KEYS)).enqueue(number)
            except ppmq.Refused as refusal:
                self.target.note_refusal(refusal.code, refusal)
            else:
                self._open.append((number, call))
                self._enqueued = number

    def _await_results(self):
        ended = deque()
        while not self.target.closed.wait(0 if self._open else 0.01):
            if self._open:
                _check_result(*self._open[0])
                ended.append((time.monotonic(), self._open.popleft()))
                self.steps += 1
            if len(ended) > _ASKED_AGAIN_AFTER:
                ended_s, earlier = ended.popleft()
                if time.monotonic() - ended_s < 20:  # Later than that, its time may have run out.
                    _check_result(*earlier)

    def _watch_worker(self):
        while not self.target.closed.wait(0.1):
            is_sound = self._worker.poll() is None or self.target.closed.is_set()
            assert is_sound, f"the worker has ended:\n{(self._folder / 'log').read_text()[-2000:]}"


def _check_result(number, call):
    assert call.result(PATIENCE_S) == number * number, f"call {number} has a wrong result"
