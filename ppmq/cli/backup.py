"""`ppmq backup` saves a snapshot of a running daemon."""

import json
import signal
import sys
from base64 import b64decode
from collections.abc import Iterator
from pathlib import Path

import click

from ppmq.backup import file
from ppmq.cli.options import endpoint_options, json_option, printable, reach
from ppmq.cli.progress import bytes_bar
from ppmq.client.endpoint import Endpoint
from ppmq.client.sync.client import Client


@click.command("backup")
@click.argument("path", metavar="FILE", type=click.Path(dir_okay=False, readable=False, path_type=Path))
@json_option
@endpoint_options
def command(path: Path, as_json: bool, endpoint: Endpoint) -> None:
    """Save a snapshot of a running daemon. FILE is replaced only once the new one is whole.

    \b
    Examples:
      ppmq backup /var/backups/ppmq-monday
    """
    # SIGTERM becomes an exception, so that the unfinished file is removed.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    with reach(endpoint, timeout=60) as client:
        size_bytes = file.write(path, _pages(client))
    summary = f"Saved {size_bytes:,} bytes to {printable(str(path))}."
    click.echo(json.dumps({"path": str(path), "bytes": size_bytes}) if as_json else summary)


def _pages(client: Client) -> Iterator[bytes]:
    reply = client.request("BACKUP")
    with bytes_bar("saving", reply["bytes"]) as advance:
        while "next" in reply:
            reply = client.request("BACKUP", after=reply["next"])
            yield (page := b64decode(reply["pairs"]))
            advance(len(page))
