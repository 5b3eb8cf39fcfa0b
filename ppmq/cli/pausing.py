"""`ppmq pause` and `ppmq resume` stop and restart the deliveries of queues."""

import json

import click

from ppmq.cli import targets
from ppmq.cli.options import endpoint_options, json_option, reach
from ppmq.cli.tables import show
from ppmq.client.endpoint import Endpoint


@click.command()
@targets.name_arguments
@json_option
@endpoint_options
def pause(endpoint: Endpoint, as_json: bool, **names: str | None) -> None:
    """Stop the deliveries of one queue, or of all of a topic's or a subscriber's.

    Publishes, acks and timers go on. The pause lasts over restarts, until `ppmq resume`.

    \b
    Examples:
      ppmq pause filescan scanner
      ppmq pause filescan
      ppmq pause --subscriber scanner
    """
    _switch(endpoint, True, targets.names(**names), as_json)


@click.command()
@targets.name_arguments
@json_option
@endpoint_options
def resume(endpoint: Endpoint, as_json: bool, **names: str | None) -> None:
    """Deliver again from queues that were paused.

    \b
    Examples:
      ppmq resume filescan scanner
      ppmq resume --subscriber scanner
    """
    _switch(endpoint, False, targets.names(**names), as_json)


def _switch(endpoint: Endpoint, paused: bool, names: dict[str, str | None], as_json: bool) -> None:
    with reach(endpoint, timeout=30) as mq:
        reply = mq.request("PAUSE" if paused else "RESUME", **names)
    if as_json:
        click.echo(json.dumps(reply))
        return
    done, needless = ("paused", "was paused already") if paused else ("resumed", "was not paused")
    for queue in reply["queues"]:
        outcome = needless if queue["was_paused"] == paused else done
        show(f"{targets.queue_name(queue['topic'], queue['subscriber'])}: {outcome}")
