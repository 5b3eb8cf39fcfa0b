"""ppmq pipeline: the config's pipelines, on Spark."""

import json
import os
import sys
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ppmq.cli.options import config_option, endpoint_options, json_option, printable
from ppmq.cli.tables import counted, show
from ppmq.config.loading import choose, load
from ppmq.config.pipelines import PipelineSettings
from ppmq.config.settings import Settings
from ppmq.protocol.errors import Error, quoted
from ppmq.spark.requirements import require

if TYPE_CHECKING:
    from ppmq.client.endpoint import Endpoint
    from ppmq.spark.pipelines.reset import Target

_PAYLOAD_CHARACTERS = 200
_names_argument = click.argument("names", metavar="[NAME]...", nargs=-1)


@click.group()
def command() -> None:
    """Check, run or reset the config's pipelines on Spark.

    \b
    Examples:
      ppmq pipeline infer /var/log/nginx/access.log
      ppmq pipeline check guessers --config examples/blocklist.yaml --sample examples/sshd.log
      ppmq pipeline run --config examples/blocklist.yaml --once
      ppmq pipeline reset guessers --to 2030-01-02T03:00:00Z
    """


@command.command()
@_names_argument
@click.option(
    "--sample",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Run this file's lines through it, and print the rows and the rejects.",
)
@config_option
@json_option
def check(names: tuple[str, ...], sample: Path | None, config: Path | None, as_json: bool) -> None:
    """Find a wrong column, bad SQL or an unsafe edit, and show the columns. It needs no daemon."""
    settings, pipelines = _choose(config, names)
    if sample:
        _show_sample(pipelines, sample, as_json)
        return
    from ppmq.spark.pipelines import runner

    columns = runner.check(settings, pipelines)
    if as_json:
        click.echo(json.dumps(columns))
        return
    for pipeline in pipelines:
        shown = ", ".join(f"{name} {kind}" for name, kind in columns[pipeline.name].items())
        to = pipeline.to.topic or pipeline.to.table
        click.echo(f"{pipeline.name}: {', '.join(pipeline.sources)} -> {to} ({shown})")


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


@command.command()
@click.argument("name")
@click.option(
    "--to",
    "target",
    required=True,
    metavar="earliest|latest|OFFSET|TIME",
    callback=lambda _context, _option, text: _target(text),
    help="The first message to read. TIME is when it was published, as in 2030-01-02T03:04:05Z.",
)
@click.option("--yes", is_flag=True, help="Do not ask.")
@endpoint_options
def reset(name: str, target: "Target", yes: bool, endpoint: "Endpoint") -> None:
    """Start a stopped pipeline afresh. It first says what will be repeated or skipped."""
    settings, (pipeline,) = _choose(click.get_current_context().params["config"], (name,))
    from ppmq.spark.pipelines.reset import reset

    def confirm(lines: list[str]) -> None:
        show("\n".join(map(printable, lines)))
        if not yes and not (sys.stdin and sys.stdin.isatty()):
            raise click.UsageError("Pass --yes to reset it so.")
        if not yes and not click.confirm("Go on?", err=True):
            raise Error("it was not reset")

    reset(settings, pipeline, endpoint, target, confirm)
    show(f"Reset {printable(name)}.")


@command.command()
@click.argument("source", metavar="TOPIC|FILE")
@endpoint_options
def infer(source: str, endpoint: "Endpoint") -> None:
    """Print a Schema, with its Pattern, Formats and Nulls, that fits a file's lines or a topic's messages."""
    require(needs_java=False)
    from ppmq.spark import samples
    from ppmq.spark.daemon import DaemonClient
    from ppmq.spark.parsing import inference

    if os.path.exists(source) and not os.path.isdir(source):
        inferred = inference.infer([[message.text() for message in samples.file_samples(Path(source))]])
    else:
        try:
            with DaemonClient(endpoint).impatient() as daemon:
                extent = daemon.extent(source)
                if extent.first > extent.offset:
                    raise Error("the topic holds no messages; give it a History, or name a file of its lines")
                inferred = inference.infer(
                    samples.topic_samples(daemon, source, extent, samples.MOST_SAMPLES)
                )
        except Error as error:
            raise Error(f"there is no file {quoted(source)}, and {error}") from None
    if not inferred.fields:
        raise Error(
            "the samples are neither JSON objects, nor syslog's or a web server's lines; "
            "write a Pattern, and try it with `ppmq pipeline check --sample`"
        )
    show(inferred.as_yaml())


def _target(text: str) -> "Target":
    match text.lower():
        case "earliest":
            return "earliest"
        case "latest":
            return "latest"
    try:
        return int(text) if text.isdecimal() else datetime.fromisoformat(text)
    except ValueError:
        raise click.BadParameter(
            "write earliest, latest, an offset, or a time like 2030-01-02T03:04:05Z"
        ) from None


def _show_sample(pipelines: list[PipelineSettings], file: Path, as_json: bool) -> None:
    from ppmq.spark.pipelines.sample import try_sample

    outcomes = try_sample(pipelines, file)
    if as_json:
        found = {
            name: {"rows": list(map(json.loads, each.rows)), "rejects": list(map(vars, each.rejects))}
            for name, each in outcomes.items()
        }
        click.echo(json.dumps(found))
        return
    for pipeline, outcome in zip(pipelines, outcomes.values(), strict=True):
        for reject in outcome.rejects:
            show(printable(f"line {reject.line}: {reject.reason}: {reject.payload[:_PAYLOAD_CHARACTERS]}"))
        for row in outcome.rows:
            show(printable(row))
        counts = f"{counted(outcome.lines, 'line')}, {counted(len(outcome.rows), 'row')}"
        unhandled = "; it has no Rejects" if outcome.rejects and pipeline.rejects is None else ""
        show(f"{pipeline.name}: {counts}, {len(outcome.rejects):,} malformed{unhandled}")


def _choose(config: Path | None, names: tuple[str, ...]) -> tuple[Settings, list[PipelineSettings]]:
    """Load the named pipelines, and make sure that Spark can be imported and started."""
    loaded = load(config)
    for warning in loaded.warnings:
        click.echo(f"ppmq: {warning}", err=True)
    chosen = choose(loaded, "pipeline", {each.name: each for each in loaded.settings.pipelines}, names)
    require(needs_delta=any(each.to.delta or any(t.delta for t in each.tables.values()) for each in chosen))
    return loaded.settings, chosen
