"""The second half of `ppmq demo`: the scan's results become a Parquet table, which SQL then sums up."""

from pathlib import Path
from typing import Any

_SHOWN_ROWS = 10
_BY_TYPE = """
    SELECT type, count(*) AS files, sum(bytes) AS total FROM {scan} GROUP BY type ORDER BY total DESC, type
"""
_DUPLICATES = """
    SELECT count(*) AS copies, max(bytes) AS size, slice(sort_array(collect_list(path)), 1, 3) AS paths
    FROM {scan} WHERE bytes > 0 GROUP BY sha256 HAVING copies > 1 ORDER BY (copies - 1) * size DESC, paths
"""


def pipeline(folder: Path) -> dict[str, Any]:
    """Return the entry of `Pipelines` that archives topic `results` under this folder."""
    return {
        "Name": "archive",
        "From": "results",
        "Schema": "path STRING, type STRING, bytes BIGINT, sha256 STRING",
        "Sql": "SELECT path, type, bytes, sha256 FROM messages",
        "To": {"Parquet": str(_table(folder))},
        "Checkpoint": str(folder.absolute() / "checkpoint"),
    }


def report(config: Path, folder: Path) -> None:
    """Run the config's pipelines once, and print bytes by file type and the duplicate files."""
    from rich.console import Console
    from rich.filesize import decimal
    from rich.table import Column, Table
    from rich.text import Text

    from ppmq.client.endpoint import find_endpoint
    from ppmq.config.loading import load
    from ppmq.spark.launch import running_spark
    from ppmq.spark.pipelines.runner import run

    settings = load(config).settings
    run(settings, settings.pipelines, find_endpoint(settings.server_socket), once=True)
    if not any(_table(folder).iterdir()):
        print("The scan found no files.")
        return
    with running_spark(None, folder / "spark.log") as spark:
        # Delivery is at least once, so a file may have been scanned twice.
        scan = spark.read.parquet(str(_table(folder))).dropDuplicates(["path"])
        types = spark.sql(_BY_TYPE, scan=scan).take(_SHOWN_ROWS)
        duplicates = spark.sql(_DUPLICATES, scan=scan).take(_SHOWN_ROWS)

    def literal(text: str) -> Text:
        return Text(text if text.isprintable() else repr(text))

    def numbers(*titles: str) -> list[Column]:
        return [Column(title, justify="right") for title in titles]

    console = Console(highlight=False)
    table = Table("Type", *numbers("Files", "Bytes"), box=None)
    for row in types:
        table.add_row(literal(row.type or "(none)"), f"{row.files:,}", decimal(row.total))
    console.print("\nBytes by file type", table)
    table = Table(*numbers("Copies", "Each"), Column("Paths", overflow="fold"), box=None)
    for row in duplicates:
        table.add_row(f"{row.copies:,}", decimal(row.size), Text("\n").join(map(literal, row.paths)))
    console.print("\nDuplicate files", table if duplicates else "- none")


def _table(folder: Path) -> Path:
    return folder.absolute() / "results.parquet"
