"""The paths that users meet, each beside the plain one in the same round. Exits with 1 if a goal is missed.

.venv/bin/python scripts/bench_paths.py [ROUNDS]
"""

import subprocess
import sys
import tempfile
from contextlib import closing
from itertools import islice
from pathlib import Path
from statistics import median
from time import perf_counter

import ppmq
from ppmq.bench import workloads
from ppmq.bench.daemon import KEYED_TOPIC, keyed, running
from ppmq.bench.workloads import BATCH

FOLDER = Path(tempfile.gettempdir())
BATCHES = 2000


def rate(*options):
    with running(FOLDER, *options) as daemon:
        return workloads.backlog(daemon, BATCHES).messages_per_s


def in_batches(subscription, count):
    while count:
        subscription.ack_many(batch := subscription.get_many(BATCH))
        count -= len(batch)


def singly(subscription, count):
    for message in islice(subscription, count):
        message.ack()


def client_rate(drain):
    payloads = workloads.payloads(BATCHES * BATCH)
    with running(FOLDER) as daemon, ppmq.connect(daemon.socket) as mq:
        start_s = perf_counter()
        mq.publish_many("t", payloads)
        with mq.subscribe("t", "s") as subscription:
            drain(subscription, len(payloads))
        return len(payloads) / (perf_counter() - start_s)


def disk_bytes(subscribers):
    with running(FOLDER, subscribers=subscribers) as daemon, closing(daemon.publisher()) as line:
        workloads.fill(line, [line.request(workloads.payloads(BATCH)) for _ in range(BATCHES // 2)])
        with ppmq.connect(daemon.socket) as mq:
            return mq.stats()["disk"]["bytes"]


def run_s(*command):
    start_s = perf_counter()
    subprocess.run(command, check=True)
    return perf_counter() - start_s


def main(rounds):
    rates = [
        (rate(), rate(KEYED_TOPIC, keyed), client_rate(in_batches), client_rate(singly))
        for _ in range(rounds)
    ]
    dedupe, client, single = (median(row[column] / row[0] for row in rates) for column in (1, 2, 3))
    print(f"dedupe with priorities: {dedupe:.2f} of the plain rate (goal: 0.5)")
    print(f"the Python client: {client:.2f} of a bare socket's rate (goal: 0.7); {single:.2f} singly")
    copies = disk_bytes(10) / disk_bytes(1)
    print(f"ten subscribers: {copies:.2f} of the disk space of one")
    with running(FOLDER) as daemon:
        pub = (Path(sys.executable).with_name("ppmq"), "pub", "--socket", daemon.socket, "t", "hello")
        runs = [(run_s(*pub), run_s(sys.executable, "-c", "")) for _ in range(20)]
    pub_s, python_s = map(median, zip(*runs, strict=True))
    print(
        f"ppmq pub: {pub_s * 1e3:.0f} ms (goal: under 150), of which Python's start is {python_s * 1e3:.0f}"
    )
    return dedupe >= 0.5 and client >= 0.7 and copies < 2 and pub_s < 0.15


if __name__ == "__main__":
    sys.exit(not main(int(sys.argv[1]) if sys.argv[1:] else 5))
