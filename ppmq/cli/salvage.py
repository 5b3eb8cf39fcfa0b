"""`ppmq salvage` saves all that is sound in a damaged store as a backup."""

import json
import signal
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import click
from msgspec import structs

from ppmq.backup.salvage.rebuild import Report
from ppmq.backup.salvage.store import salvage
from ppmq.cli.options import config_option, json_option, printable
from ppmq.cli.progress import bytes_bar, working
from ppmq.cli.tables import counted
from ppmq.config.loading import load
from ppmq.protocol.errors import Error
from ppmq.storage.opening import data_location, recover_store


@click.command("salvage")
@click.argument("path", metavar="FILE", type=click.Path(dir_okay=False, readable=False, path_type=Path))
@config_option
@json_option
def command(path: Path, config: Path | None, as_json: bool) -> None:
    """Read the config's damaged store without changing it, and write all that is sound as a backup.

    It says what is lost. Stop the daemon first; afterwards, move the store away and restore FILE.

    \b
    Examples:
      ppmq salvage /var/backups/ppmq-salvaged --config /etc/ppmq/config.yaml
    """
    # SIGTERM becomes an exception, so that the unfinished file is removed.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    settings = load(config).settings
    try:
        with ExitStack() as held:
            with bytes_bar("reading") as advance:
                found = held.enter_context(recover_store(settings, advance))
            with working("rebuilding"):
                report = salvage(found, path)
    except sqlite3.Error as fault:
        raise Error(f"cannot keep notes in the temporary folder: {fault}") from None
    except OSError as fault:
        raise Error(f"cannot read the store in {data_location(settings)}: {fault}") from None
    if as_json:
        click.echo(json.dumps({"path": str(path), **structs.asdict(report)}))
    else:
        away = "give Store another prefix" if settings.store else f"move {settings.data_path}/ppmq-store away"
        lines = *_lines(report, path), f"To go on, {away}, and run `ppmq restore {path}`."
        click.echo("\n".join(map(printable, lines)))


def _lines(report: Report, path: Path) -> Iterator[str]:
    yield from (f"Damage: {text}" for text in report.damage)
    for topic, count in report.lost.items():
        yield f"Lost: {counted(count, 'message')} of topic {topic!r}"
    for topic, count in report.requeued.items():
        yield f"Queued again, though some may have been acked: {counted(count, 'message')} of topic {topic!r}"
    yield from (f"Note: {text}" for text in report.notes)
    yield f"Saved {counted(report.messages, 'message')} of {counted(report.topics, 'topic')} to {path}."
    if not report.lost:
        yield "No message is known to be lost."
    if report.damage:
        yield "If the damage took acks, their messages are delivered again."
