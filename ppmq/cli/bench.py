"""`ppmq bench` measures this machine."""

import json
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from ppmq.bench import workloads
from ppmq.bench.daemon import KEYED_TOPIC, keyed, running
from ppmq.bench.workloads import BATCH, PAYLOAD_BYTES, PUBLISHERS
from ppmq.cli.options import json_option
from ppmq.protocol.errors import Error
from ppmq.protocol.limits import MIB

# Each figure has a title, a factor by which it is scaled, and a unit.
_FIGURES = {
    "sync_seconds": ("The disk's own sync", 1e6, "µs"),
    "batch_per_second": (f"Published, delivered and acked, {BATCH} at a time", 1, "messages/s"),
    "memory_bytes": ("Private memory with all of them waiting", 1 / MIB, "MiB"),
    "dedupe_per_second": ("The same with dedupe and three priorities", 1, "messages/s"),
    "single_per_second": (f"Confirmed one at a time, from {PUBLISHERS} publishers", 1, "messages/s"),
    "latency_seconds": ("From a publish to its confirm and delivery", 1e6, "µs"),
}


@click.command()
@click.argument(
    "folder", default=".", type=click.Path(exists=True, file_okay=False, writable=True, path_type=Path)
)
@click.option("--messages", default=300_000, type=click.IntRange(1000, 10_000_000), show_default=True)
@json_option
def command(folder: Path, messages: int, as_json: bool) -> None:
    """Measure this machine, with daemons of its own whose data goes under FOLDER for the time.

    Choose a folder on the disk that DataPath is on: in /tmp a sync may cost nothing. Times are medians.

    \b
    Examples:
      ppmq bench
      ppmq bench ~/.local/share --json
    """
    # SIGTERM becomes an exception, so that the daemon and its folder are removed.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    if not as_json:
        click.echo(f"{messages:,} messages of {PAYLOAD_BYTES} bytes, every one synced to {folder.resolve()}")
    figures = {}
    try:
        for name, value in _measure(folder.resolve(), messages):
            figures[name] = value
            title, scale, unit = _FIGURES[name]
            if not as_json:
                click.echo(f"{title:<48}{value * scale:>10,.0f} {unit}")
    except OSError as error:
        raise Error(f"cannot measure in {folder}: {error.strerror or error}") from None
    if as_json:
        click.echo(json.dumps(figures))


def _measure(folder: Path, messages: int) -> Iterator[tuple[str, float]]:
    batches, samples = messages // BATCH, min(1000, messages // BATCH)
    with TemporaryDirectory(prefix="ppmq-bench-", dir=folder) as scratch:
        yield "sync_seconds", workloads.sync_s(Path(scratch), samples)
    with running(folder) as daemon:
        backlog = workloads.backlog(daemon, batches)
    yield "batch_per_second", backlog.messages_per_s
    yield "memory_bytes", backlog.memory_bytes
    with running(folder, KEYED_TOPIC, keyed) as daemon:
        yield "dedupe_per_second", workloads.backlog(daemon, batches).messages_per_s
    with running(folder) as daemon:
        yield "single_per_second", workloads.singles(daemon, max(0.2, samples / 500))
    with running(folder) as daemon:
        yield "latency_seconds", workloads.latency_s(daemon, samples)
