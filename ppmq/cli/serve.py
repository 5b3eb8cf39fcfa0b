"""`ppmq serve` runs the daemon."""

from pathlib import Path

import click

from ppmq.cli.options import config_option
from ppmq.config.extras import require_for_listeners
from ppmq.config.loading import load
from ppmq.daemon import logs, server


@click.command()
@config_option
def command(config: Path | None) -> None:
    """Run the daemon, until SIGTERM or Ctrl-C.

    Without a config file it keeps its socket and data in your XDG folders, and makes topics and
    subscribers on first use.

    \b
    Examples:
      ppmq serve --config config.example.yaml
    """
    loaded = load(config)
    logs.set_up()
    for warning in loaded.warnings:
        logs.log.warning("%s", warning)
    require_for_listeners(loaded.settings)
    openers = [_http()] if loaded.settings.http else []
    if loaded.settings.serves_mqtt():
        from ppmq.daemon.mqtt import listeners as mqtt_listeners

        openers.append(mqtt_listeners.listen)
    server.serve(loaded.settings, openers, loaded.path, _node() if loaded.settings.cluster else None)


def _http() -> server.ListenerOpener:
    from ppmq.http.site import listen

    return listen


def _node() -> type[server.Daemon]:
    from ppmq.cluster.node import Node

    return Node
