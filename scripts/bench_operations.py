"""How long another client's confirms take while a large backlog is searched, backed up and purged.

usage: python scripts/bench_operations.py [MESSAGES]
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import ppmq

PPMQ = [sys.executable, "-m", "ppmq"]
PAYLOAD = "x" * 128
TARGET_MS = 50


@contextmanager
def serving(folder: Path) -> Iterator[Path]:
    config = folder / "ppmq.yaml"
    settings = {
        "ServerSocket": str(folder / "mq.sock"),
        "DataPath": str(folder / "data"),
        "Subscribers": [{"Name": "s"}],
        "Topics": [{"Name": name, "Subscribers": ["s"]} for name in ("bulk", "probe")],
    }
    config.write_text(json.dumps(settings))
    with subprocess.Popen([*PPMQ, "serve", "--config", config], stderr=subprocess.DEVNULL) as daemon:
        try:
            yield config
        finally:
            daemon.terminate()


def confirms_ms(mq: ppmq.Client, goes_on: Callable[[], bool]) -> list[float]:
    """One publish at a time, at least twice."""
    times: list[float] = []
    while goes_on() or len(times) < 2:
        start_s = time.perf_counter()
        mq.publish("probe", PAYLOAD)
        times.append(1000 * (time.perf_counter() - start_s))
    return times


def during(mq: ppmq.Client, config: Path, *words: str) -> list[float]:
    """Counts from when the verb has connected, so that Python's start does not dilute the sample."""
    alone = mq.stats()["connections"]
    with subprocess.Popen([*PPMQ, *words, "--config", config], stdout=subprocess.DEVNULL) as verb:
        while verb.poll() is None and mq.stats()["connections"] <= alone:
            time.sleep(0.002)
        times = confirms_ms(mq, lambda: verb.poll() is None)
    if verb.returncode:
        sys.exit(f"ppmq {words[0]} failed")
    while mq.stats()["connections"] > alone:  # or the next verb would seem never to connect
        time.sleep(0.002)
    return times


def p99(times: list[float]) -> float:
    return statistics.quantiles(times, n=100, method="inclusive")[98]


def main(count: int) -> int:
    with (
        tempfile.TemporaryDirectory(prefix="mq") as folder,
        serving(Path(folder)) as config,
        ppmq.connect(Path(folder) / "mq.sock") as mq,
    ):
        mq.publish_many("bulk", (PAYLOAD for _ in range(count)))
        end_s = time.monotonic() + 3
        runs = {
            "at rest": confirms_ms(mq, lambda: time.monotonic() < end_s),
            "why": during(mq, config, "why", "bulk", "absent"),
            "backup": during(mq, config, "backup", f"{folder}/copy"),
            "purge": during(mq, config, "purge", "bulk", "--yes"),
        }
        assert mq.stats()["topics"]["bulk"]["subscribers"]["s"]["dropped"] == count
    print(f"Another client's confirms, with {count:,} messages of {len(PAYLOAD)} bytes queued")
    print(
        f"{'during':8} {'seconds':>8} {'confirms':>9} {'p50 ms':>8} {'p99 ms':>8} {'max ms':>8}  p99 / rest"
    )
    for name, times in runs.items():
        figures = " ".join(f"{ms:8.1f}" for ms in (statistics.median(times), p99(times), max(times)))
        ratio = p99(times) / p99(runs["at rest"])
        print(f"{name:8} {sum(times) / 1000:8.1f} {len(times):9,} {figures}  {ratio:.1f}")
    missed = [name for name, times in runs.items() if p99(times) >= TARGET_MS]
    print(f"p99 under {TARGET_MS} ms: {'missed during ' + ', '.join(missed) if missed else 'met'}")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000))
