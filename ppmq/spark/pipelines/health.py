"""Tells the daemon how each pipeline is, for `ppmq status`, the page and the metrics."""

import hashlib
import os
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from ppmq.config.pipelines import PipelineSettings
from ppmq.protocol.errors import Error, Refused
from ppmq.protocol.health import REPORT_EVERY_S, Health
from ppmq.spark.checkpoint import Checkpoint
from ppmq.spark.daemon import DaemonClient
from ppmq.spark.pipelines.progress import Stats

_LOOK_EVERY_S = 1.0
_ERROR_CHARACTERS = 1000


def place_of(checkpoint: Checkpoint) -> str:
    """Return a name for this host and this checkpoint, which tells nothing of either."""
    return hashlib.sha256(os.fsencode(f"{socket.gethostname()}:{checkpoint.folder}")).hexdigest()[:32]


def runs_elsewhere(daemon: DaemonClient, pipeline: PipelineSettings, checkpoint: Checkpoint) -> bool:
    """Say whether the pipeline has lately reported from a place where our lock does not keep it out."""
    with suppress(Refused):  # The daemon may not know of the pipeline.
        last = daemon.ask("REPORT", topic=pipeline.sources[0], cursor=pipeline.name)
        return last["state"] in ("starting", "running") and last["place"] != place_of(checkpoint)
    return False


def report(daemon: DaemonClient, stats: Stats) -> None:
    """A pipeline goes on without its reports, as when the daemon is away or of an older release."""
    with suppress(Error):
        for topic in stats.settings.sources:
            daemon.ask("REPORT", topic=topic, cursor=stats.settings.name, health=_health(stats))


@contextmanager
def reporting(daemon: DaemonClient, pipelines: Sequence[Stats]) -> Iterator[None]:
    """Report from a thread of its own, so that a long batch does not look like a dead process."""
    done = threading.Event()

    def keep_reporting() -> None:
        sent: dict[str, Health] = {}
        looks = 0
        while not done.is_set():
            for stats in pipelines:
                if sent.get(stats.settings.name) != (health := _health(stats)) or not looks % REPORT_EVERY_S:
                    sent[stats.settings.name] = health
                    report(daemon, stats)
            looks += 1
            done.wait(_LOOK_EVERY_S)

    thread = threading.Thread(target=keep_reporting, name="health")
    thread.start()
    try:
        yield
    except Error as error:
        for stats in pipelines:
            if stats.state == "starting":
                stats.fail(str(error))
        raise
    finally:
        done.set()
        thread.join()
        with daemon:
            for stats in pipelines:
                if stats.state != "failed":
                    stats.state = "stopped"
                report(daemon, stats)


def _health(stats: Stats) -> Health:
    return Health(
        state=stats.state,
        topics=stats.settings.sources,
        place=stats.place,
        last_batch_ns=stats.last_batch_ns,
        error=stats.error and stats.error[:_ERROR_CHARACTERS].encode(errors="replace").decode(),
        error_ns=stats.error_ns,
        read=stats.read,
        written=stats.written,
        malformed=stats.malformed,
        late=stats.late,
        failures=stats.failures,
    )
