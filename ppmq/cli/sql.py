"""ppmq sql: a query over topics and pipelines' tables."""

from typing import TYPE_CHECKING

import click

from ppmq.cli.options import endpoint_options, printable
from ppmq.cli.tables import Figure, show, table
from ppmq.config.loading import load
from ppmq.spark.requirements import require

if TYPE_CHECKING:
    from ppmq.client.endpoint import Endpoint

_MOST_ROWS = 1000


@click.command()
@click.argument("query")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object for each row.")
@endpoint_options
def command(query: str, as_json: bool, endpoint: "Endpoint") -> None:
    """Run Spark SQL over what topics still hold, and over pipelines' tables. It consumes nothing.

    A topic is a table with the columns that its payloads have. A pipeline's table has its name.

    \b
    Examples:
      ppmq sql 'DESCRIBE requests'
      ppmq sql 'SELECT ip, count(*) FROM requests WHERE status = 404 GROUP BY ip'
    """
    settings = load(click.get_current_context().params["config"]).settings
    require()
    from ppmq.spark.query import answering

    with answering(query, settings, endpoint) as answer:
        if as_json:
            for line in answer.as_json():
                show(line)
            return
        rows = answer.as_text(_MOST_ROWS + 1)
    kinds = [Figure if is_numeric else str for is_numeric in answer.is_numeric]
    cells = [
        [kind("NULL" if text is None else text) for kind, text in zip(kinds, row, strict=True)]
        for row in rows
    ]
    show(table(list(map(printable, answer.names)), cells[:_MOST_ROWS]) or "No rows.")
    if len(rows) > _MOST_ROWS:
        click.echo(f"ppmq: these are the first {_MOST_ROWS:,} rows; --json prints them all", err=True)
