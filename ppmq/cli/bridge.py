"""`ppmq bridge` runs the config's bridges to other MQTT brokers."""

import signal
import threading
import time
from importlib.util import find_spec
from pathlib import Path

import click

from ppmq.cli.options import config_option
from ppmq.config.bridges import BridgeSettings, BrokerUrl
from ppmq.config.errors import ConfigError
from ppmq.config.extras import how_to_install
from ppmq.config.loading import choose, load
from ppmq.daemon import logs
from ppmq.protocol.errors import Error, quoted


@click.command("bridge")
@click.argument("names", metavar="[NAME]...", nargs=-1)
@config_option
def command(names: tuple[str, ...], config: Path | None) -> None:
    """Run the named bridges, or all of them, until SIGTERM or Ctrl-C.

    It runs on the daemon's host, and waits for the daemon and the other brokers for as long as it takes.

    \b
    Examples:
      ppmq bridge --config /etc/ppmq/config.yaml
      ppmq bridge cloud
    """
    loaded = load(config)
    logs.set_up()
    for warning in loaded.warnings:
        logs.log.warning("%s", warning)
    chosen = choose(loaded, "bridge", {each.name: each for each in loaded.settings.bridges}, names)
    if not find_spec("paho"):
        raise ConfigError(f"a bridge needs paho-mqtt: {how_to_install('bridge')}")
    from ppmq.bridge.peer import allow_byte_order_marks
    from ppmq.bridge.runner import STOP_S, Bridge

    allow_byte_order_marks()
    stop = threading.Event()
    bridges = [Bridge(loaded.settings, bridge, _url(bridge), stop) for bridge in chosen]
    # A thread may be stuck in a connect, which must not hold up the exit.
    threads = [threading.Thread(target=bridge.run, daemon=True) for bridge in bridges]
    signals = {signal.SIGTERM, signal.SIGINT}
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    for thread in threads:
        thread.start()
    while (is_whole := all(thread.is_alive() for thread in threads)) and not signal.sigtimedwait(signals, 1):
        logs.repeats.sum_up()
    stop.set()
    deadline_s = time.monotonic() + STOP_S + 1
    for thread in threads:
        thread.join(max(0, deadline_s - time.monotonic()))
    if not is_whole:
        raise Error("a bridge has failed, for the reason above")


def _url(bridge: BridgeSettings) -> BrokerUrl:
    try:
        return bridge.resolve_url()
    except ValueError as error:
        raise ConfigError(f"bridge {quoted(bridge.name)}: {error}") from None
