"""Each store's rates through a real daemon, beside LevelDB's in the same round. Exits with 1 below the goal.

.venv/bin/python -m scripts.bench_stores [ROUNDS]

It starts the servers as the tests do: on loopback, and syncing every commit.
"""

import sys
from contextlib import contextmanager
from statistics import median
from tempfile import TemporaryDirectory

from ppmq.bench import workloads
from ppmq.bench.daemon import KEYED_TOPIC, BenchDaemon, keyed, plain
from ppmq.bench.workloads import BATCH, WINDOW
from ppmq.demo.processes import Processes
from tests.servers import LASTING, store_config

GOAL = 0.25  # of LevelDB's rate in batches, for PostgreSQL


@contextmanager
def running(kind, topic=None, make_message=plain):
    with TemporaryDirectory(prefix="ppmq-bench-") as data, Processes() as processes:
        queue = {
            "Subscribers": [{"Name": "s", "BatchSize": BATCH, "MaxInFlight": BATCH * WINDOW}],
            "Topics": [{"Name": "t", "Subscribers": ["s"], **(topic or {})}],
        }
        processes.configure(store_config(kind, data) | queue)
        yield BenchDaemon(processes, make_message)


def measure(kind):
    with running(kind) as daemon:
        batches = workloads.backlog(daemon, 2000).messages_per_s
        singles = workloads.singles(daemon, 1)
    with running(kind, KEYED_TOPIC, keyed) as daemon:
        return {
            "batches": batches,
            "keyed": workloads.backlog(daemon, 150).messages_per_s,
            "singles": singles,
        }


def main(count):
    rounds = [{kind: measure(kind) for kind in LASTING} for _ in range(count)]

    def ratio(kind, work):
        return median(rates[kind][work] / rates["leveldb"][work] for rates in rounds)

    works = list(rounds[0]["leveldb"])
    print(f"Messages a second, and the share of LevelDB's: medians of {count} rounds")
    print(f"{'':12}" + "".join(f"{work:>18}" for work in works))
    for kind in LASTING:
        cells = (f"{median(r[kind][work] for r in rounds):12,.0f} {ratio(kind, work):5.2f}" for work in works)
        print(f"{kind:12}" + "".join(cells))
    missed = ratio("postgresql", "batches") < GOAL
    print(f"PostgreSQL at {GOAL} of LevelDB or more in batches: {'missed' if missed else 'met'}")
    return missed


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 3))
