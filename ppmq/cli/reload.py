"""`ppmq reload` applies an edited config without a restart."""

import json

import click

from ppmq.cli.options import endpoint_options, json_option, printable, reach
from ppmq.cli.tables import alarm, show
from ppmq.client.endpoint import Endpoint
from ppmq.config.errors import ConfigError
from ppmq.protocol.errors import Code, Refused


@click.command("reload")
@click.option("--dry-run", is_flag=True, help="Say what would change, and change nothing.")
@json_option
@endpoint_options
def command(endpoint: Endpoint, dry_run: bool, as_json: bool) -> None:
    """Have the daemon read its config file and certificates again, as SIGHUP does.

    Connections stay open. A bad file changes nothing, and exits with 2.

    \b
    Examples:
      ppmq reload --dry-run
      ppmq reload
    """
    try:
        with reach(endpoint, timeout=60) as mq:
            reply = mq.request("RELOAD", dry_run=dry_run)
    except Refused as refusal:
        if refusal.code not in (Code.INVALID, Code.CONFLICT):
            raise
        raise ConfigError(f"{refusal.message}\nNothing was changed.") from None
    if as_json:
        click.echo(json.dumps(reply))
        return
    for warning in reply["warnings"]:
        click.echo(f"ppmq: warning: {printable(warning)}", err=True)
    if reply["changes"]:
        show(_listed("A reload would apply:" if dry_run else "Applied:", reply["changes"]))
    else:
        show("A reload would change nothing." if dry_run else "Reloaded; nothing changed.")
    if reply["restart"]:
        show(_listed(alarm("Only a restart applies:"), reply["restart"]))


def _listed(head: str, lines: list[str]) -> str:
    return "\n  ".join([head, *map(printable, lines)])
