"""ppmq pipeline: the config's pipelines, on Spark."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ppmq.cli.options import config_option, endpoint_options, json_option
from ppmq.config.errors import ConfigError, did_you_mean
from ppmq.config.loading import load
from ppmq.config.pipelines import PipelineSettings
from ppmq.config.settings import Settings
from ppmq.protocol.errors import Error, quoted
from ppmq.spark.requirements import missing

if TYPE_CHECKING:
    from ppmq.client.endpoint import Endpoint

_names_argument = click.argument("names", metavar="[NAME]...", nargs=-1)


@click.group()
def command() -> None:
    """Check or run the config's pipelines on Spark.

    \b
    Examples:
      ppmq pipeline run --config examples/blocklist.yaml --once
    """


@command.command()
@_names_argument
@config_option
@json_option
def check(names: tuple[str, ...], config: Path | None, as_json: bool) -> None:
    """Find a wrong column or bad SQL, and show each pipeline's columns. It needs no daemon."""
    settings, pipelines = _choose(config, names)
    from ppmq.spark.pipelines import runner

    columns = runner.check(settings, pipelines)
    if as_json:
        click.echo(json.dumps(columns))
        return
    for pipeline in pipelines:
        shown = ", ".join(f"{name} {kind}" for name, kind in columns[pipeline.name].items())
        click.echo(
            f"{pipeline.name}: {pipeline.source} -> {pipeline.to.topic or pipeline.to.parquet} ({shown})"
        )


@command.command()
@_names_argument
@click.option("--once", is_flag=True, help="Process what is there now, then exit.")
@click.option(
    "--master", metavar="URL", help="A Spark cluster, such as spark://HOST:7077. Default: this host."
)
@click.option("--skip-lost", is_flag=True, help="Go on past messages that the log has lost.")
@endpoint_options
def run(
    names: tuple[str, ...], once: bool, master: str | None, skip_lost: bool, endpoint: "Endpoint"
) -> None:
    """Run the named pipelines, or all of them, until stopped."""
    settings, pipelines = _choose(click.get_current_context().params["config"], names)
    from ppmq.spark.pipelines import runner

    runner.run(settings, pipelines, endpoint, once=once, master=master, skip_lost=skip_lost)


def _choose(config: Path | None, names: tuple[str, ...]) -> tuple[Settings, list[PipelineSettings]]:
    """Also makes sure that Spark can be imported and started."""
    loaded = load(config)
    for warning in loaded.warnings:
        click.echo(f"ppmq: {warning}", err=True)
    known = {pipeline.name: pipeline for pipeline in loaded.settings.pipelines}
    if loaded.path is None:
        raise ConfigError("pipelines are defined in a config file; name one with --config")
    if not known:
        raise ConfigError(f"{loaded.path} has no Pipelines")
    for name in names:
        if name not in known:
            hint = did_you_mean(name, known) or f"; it has {', '.join(known)}"
            raise ConfigError(f"{loaded.path} has no pipeline {quoted(name)}{hint}")
    if lack := missing():
        raise Error(lack)
    return loaded.settings, [known[name] for name in dict.fromkeys(names or known)]
