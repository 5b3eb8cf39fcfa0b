"""Tells from samples of a daemon under a steady load whether it leaks."""

import os
from itertools import pairwise

from ppmq.daemon.memory import private_bytes
from ppmq.protocol.limits import MIB

# Each has what stands for a quarter of the run, and how much higher that may be in the last quarter than in
# the first two. The disk's peaks follow the pace of the load, so it is judged by what compaction leaves.
_MEASURES = {
    "The most MiB of memory": (max, 1.5),
    "The most descriptors": (max, 8),
    "The least MiB on disk": (min, 2),
}


def sample(daemon):
    pid, disk_bytes = daemon.process.pid, daemon.ask(command="STATS")["disk"]["bytes"]
    return private_bytes(pid) / MIB, len(os.listdir(f"/proc/{pid}/fd")), disk_bytes / MIB


def by_quarter(samples):
    ends = [len(samples) * quarter // 4 for quarter in range(5)]
    return {
        name: [choose(values[start:stop]) for start, stop in pairwise(ends)]
        for (name, (choose, _)), values in zip(_MEASURES.items(), zip(*samples, strict=True), strict=True)
    }


def leaks(samples):
    return [
        name for name, each in by_quarter(samples).items() if each[3] > max(each[:2]) + _MEASURES[name][1]
    ]
