"""`ppmq verify` checks a store that is not in use, or a backup."""

import json
from pathlib import Path

import click
from msgspec import structs

from ppmq.backup import file
from ppmq.backup.verifying import Report, verify
from ppmq.cli.options import config_option, json_option, printable
from ppmq.cli.progress import bytes_bar
from ppmq.config.loading import load
from ppmq.protocol.errors import Error
from ppmq.storage.interface import SALVAGE
from ppmq.storage.opening import data_location, read_store


@click.command("verify")
@click.argument(
    "path", metavar="[FILE]", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@config_option
@json_option
def command(path: Path | None, config: Path | None, as_json: bool) -> None:
    """Check the config's store while no daemon uses it, or else a backup. It changes nothing.

    It exits with 1 if anything is damaged, and names that.

    \b
    Examples:
      ppmq verify --config /etc/ppmq/config.yaml
      ppmq verify /var/backups/ppmq-monday
    """
    try:
        place, report = _check(path, config)
    except Error as error:
        if as_json:
            click.echo(json.dumps({"ok": False, "error": str(error)}))
        raise
    if as_json:
        click.echo(json.dumps({"ok": not report.faults, **structs.asdict(report)}))
    elif report.faults:
        click.echo("\n".join(map(printable, report.findings)))
    else:
        counts = f"Topics: {report.topics:,}. Queues: {report.queues:,}. Messages: {report.messages:,}."
        click.echo(f"{printable(place)} is sound. {counts}")
    if report.faults:
        advice = "Restore it, and then salvage that store: `ppmq salvage FILE`" if path else SALVAGE
        raise Error(f"{printable(place)} is damaged. Faults: {report.faults:,}. {advice}")


def _check(path: Path | None, config: Path | None) -> tuple[str, Report]:
    with bytes_bar("checking") as advance:
        if path:
            with file.read(path, advance) as backup:
                return str(path), verify(backup, advance)
        settings = load(config).settings
        with read_store(settings) as reader:
            return data_location(settings), verify(reader, advance)
