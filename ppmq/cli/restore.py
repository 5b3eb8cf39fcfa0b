"""`ppmq restore` fills an empty store from a backup."""

import json
from contextlib import ExitStack, closing
from pathlib import Path

import click

from ppmq.backup import file
from ppmq.backup.restoring import restore
from ppmq.cli.options import config_option, json_option, printable
from ppmq.cli.progress import bytes_bar
from ppmq.config.loading import load
from ppmq.storage.opening import data_location, open_store, require_lasting


@click.command("restore")
@click.argument("path", metavar="FILE", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@config_option
@json_option
def command(path: Path, config: Path | None, as_json: bool) -> None:
    """Fill the config's empty store from a backup. Every topic gets a new epoch.

    Run it as the daemon's user, while the daemon is stopped.

    \b
    Examples:
      ppmq restore /var/backups/ppmq-monday --config /etc/ppmq/config.yaml
    """
    settings = load(config).settings
    require_lasting(settings)
    place = data_location(settings)
    with ExitStack() as held:
        with bytes_bar("checking", path.stat().st_size) as advance:
            backup = held.enter_context(file.read(path, advance))
        with closing(open_store(settings)) as store, bytes_bar("restoring", backup.size_bytes) as advance:
            restore(backup, store, advance)
    created = backup.header.created
    summary = printable(f"Restored the backup of {created} into {place}, under new epochs.")
    click.echo(json.dumps({"created": created, "store": place}) if as_json else summary)
