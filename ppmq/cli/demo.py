"""`ppmq demo` scans a folder through a daemon that is killed halfway."""

import dataclasses
import json
import os
import signal
import sys
import sysconfig
from pathlib import Path

import click
from rich.console import Console
from rich.filesize import decimal
from rich.progress import Progress

from ppmq.cli.options import json_option, printable
from ppmq.demo.files import Listing, list_files
from ppmq.demo.processes import Processes
from ppmq.demo.scenario import Counts, Scenario, settings
from ppmq.protocol.errors import Error
from ppmq.spark import demo as spark_demo
from ppmq.spark.requirements import missing


@click.command("demo")
@click.argument("folder", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@json_option
def command(folder: Path | None, as_json: bool) -> None:
    """Hash the files of FOLDER through a daemon that is killed halfway, and check that none was missed.

    The default is Python's standard library. Files are only read. With Spark installed, a pipeline then sums
    up the results, unless --json or PPMQ_NO_SPARK=1 is given.

    \b
    Examples:
      ppmq demo /usr/share/doc
    """
    wants_spark = not as_json and os.environ.get("PPMQ_NO_SPARK", "") in ("", "0")
    os.environ.pop("PPMQ_USER", None)  # That login is for another daemon.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    console = Console(stderr=as_json, markup=False, highlight=False, emoji=False, soft_wrap=True)
    root = (folder or Path(sysconfig.get_path("stdlib"))).resolve()
    with console.status("Listing files"):
        listing = list_files(root, set() if folder else {root / "site-packages", root / "dist-packages"})
    console.print(_found(listing, root))
    if not listing.files:
        click.echo(json.dumps(dataclasses.asdict(Counts(0))) if as_json else "There is nothing to scan.")
        return
    lack = missing() if wants_spark else None
    with Processes() as processes:
        pipelines = [spark_demo.pipeline(processes.folder)] if wants_spark and not lack else []
        processes.configure(settings(len(listing.files)) | {"Pipelines": pipelines})
        with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task("Scanning", total=len(listing.files))
            counts = Scenario(processes, root, listing.files, console.print).run(lambda: bar.advance(task))
        click.echo(json.dumps(dataclasses.asdict(counts)) if as_json else _summary(counts))
        if counts.missed or counts.doubled:
            raise Error(f"{counts.missed:,} files were missed, and {counts.doubled:,} results stored twice")
        if pipelines:
            console.print("\nSpark now reads the results, which takes a moment to start.")
            spark_demo.report(processes.config, processes.folder)
        elif lack:
            console.print(f"\nThe demo's second half sums up the results with Spark.\n{lack}")


def _found(listing: Listing, root: Path) -> str:
    text = f"Found {len(listing.files):,} files in {printable(str(root))}."
    if listing.others:
        text += f" Passed over {listing.others:,} symlinks and special files."
    if listing.closed_folders:
        text += f" Could not open {listing.closed_folders:,} folders."
    return text


def _summary(counts: Counts) -> str:
    rows = {
        "files found": counts.files,
        "jobs published": counts.published,
        "  collapsed by dedupe": counts.replaced,
        "  acknowledged": counts.acked,
        "results stored": counts.results,
        "  of unreadable files": counts.unreadable,
        "  stored twice": counts.doubled,
        "files missed": counts.missed,
    }
    lines = ["", *(f"  {label:<24}{count:>10,}" for label, count in rows.items()), ""]
    verdict = "" if counts.missed else " No file was missed."
    return "\n".join([*lines, f"Hashed {decimal(counts.bytes)} in {counts.seconds:.1f} s.{verdict}"])
