"""This is a worker process of the demo, run as `python -m ppmq.demo.scanner SOCKET FOLDER`."""

import sys
from pathlib import Path

from msgspec import json

import ppmq
from ppmq.demo.files import identity, scan


def work(socket: str, folder: Path) -> None:
    with ppmq.connect(socket) as mq, mq.subscribe("scan", "scanner") as jobs:
        for first in jobs:
            batch = [first, *iter(lambda: jobs.get(timeout=0), None)]
            mq.publish_many("results", (_result(folder, job.data) for job in batch))
            # The acks come last. After an earlier crash the jobs come again, and the daemon drops their
            # repeated results by idempotency key.
            for job in batch:
                job.ack()


def _result(folder: Path, path: bytes) -> ppmq.Outgoing:
    return ppmq.Outgoing(json.encode(scan(folder, path)).decode(), idempotency_key=identity(path))


if __name__ == "__main__":
    work(sys.argv[1], Path(sys.argv[2]))
