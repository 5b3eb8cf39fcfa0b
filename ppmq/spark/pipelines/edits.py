"""Refuses an edit that does not fit what a pipeline has stored: its position, its state, or its table."""

import re
from pathlib import Path

from msgspec import structs
from pyspark.sql import SparkSession, types

from ppmq.protocol.errors import Error
from ppmq.spark.checkpoint import Checkpoint
from ppmq.spark.pipelines.definition import Definition, stored_definition
from ppmq.spark.pipelines.offsets import stored_offset
from ppmq.spark.pipelines.plan import Plan
from ppmq.spark.pipelines.state import Operator, stateful_operators
from ppmq.spark.sinks.layout import Layout
from ppmq.spark.sinks.parquet import parquet_layout

# These are SQL's ways to ask for the present moment, each with a constant that can stand in for it.
_NOW = {
    r"\b(current_timestamp|localtimestamp)\b(\s*\(\s*\))?|\bnow\s*\(\s*\)": "timestamp_seconds(0)",
    r"\bcurrent_time\b(\s*\(\s*\d?\s*\))?": "TIME '04:05:06'",
    r"\bunix_timestamp\s*\(\s*\)": "0L",
}


def check_checkpoint(spark: SparkSession, new: Definition, checkpoint: Checkpoint) -> None:
    """A checkpoint without a definition is taken as it is. Raises Error."""
    if (batch := checkpoint.last_batch("offsets")) is None:
        return
    old, sources = stored_definition(checkpoint), new.settings.sources
    read = stored_offset(checkpoint, batch, old.settings.sources if old else sources).topics
    change = None
    if read.keys() != set(sources):
        before = ", ".join(read) if old else "one topic"
        change = f"From is now {', '.join(sources)}, but its checkpoint is of {before}"
    elif old and old != new and checkpoint.last_batch("commits") is not None:
        change = _change_of_state(spark, old, new)
    if change:
        raise Error(
            f"{change}. Undo the edit, or start afresh with "
            f"`ppmq pipeline reset {new.settings.name} --to earliest` (or latest, an offset or a time)"
        )


def check_table(spark: SparkSession, new: Definition, layout: Layout, checkpoint: Checkpoint) -> None:
    """Hold the rows against the table itself, which outlives a reset. Raises Error."""
    to = new.settings.to
    if to.delta:
        from ppmq.spark.sinks.delta import delta_layout

        stored = delta_layout(to.delta)
    else:
        assert to.parquet is not None
        stored = parquet_layout(Path(to.parquet))
        old = stored_definition(checkpoint) if stored and stored.partition_by else None
        if stored and old and old != new and old.settings.to.parquet == to.parquet:
            # The names of a partition's folders do not tell its type.
            kinds = [each for each in Plan(spark, old).dry_rows().schema if each.name in stored.partition_by]
            stored = Layout(types.StructType([*stored.columns, *kinds]), stored.partition_by)
    if stored and (changes := list(stored.changes_to(layout, may_add=bool(to.delta)))):
        raise Error(
            f"its rows no longer fit the table {to.table}: {'; '.join(changes)}. Undo the edit, or name "
            "a new folder in To, which `ppmq pipeline reset` can fill from what the topic still holds"
        )


def _change_of_state(spark: SparkSession, old: Definition, new: Definition) -> str | None:
    before, after = _operators(spark, old), _operators(spark, new)
    if before != after:
        for with_types in (False, True):
            if (held := _shown(before, with_types)) != (wanted := _shown(after, with_types)):
                return f"its state holds {held}, but the SQL now needs {wanted}"
        return f"its state holds {held}, and a window or an expression in that has changed"
    if not before:
        return None
    if old.settings.emits_updates != new.settings.emits_updates:
        return f"its state was kept for `Emit: {'updates' if old.settings.emits_updates else 'final'}`"
    followed, watermark = old.settings.watermark, new.settings.watermark
    if followed and not watermark:  # Closed windows would open again, and Spark would keep the old time.
        return f"its watermark has followed the column {followed.column}, so the Watermark cannot be removed"
    if followed and watermark and followed.column.lower() != watermark.column.lower():
        return f"its watermark has followed the column {followed.column}, not {watermark.column}"
    return None


def _operators(spark: SparkSession, definition: Definition) -> list[Operator]:
    # The optimizer would put the present moment into the plan, which then never equals another.
    sql = definition.settings.sql
    for call, constant in _NOW.items():
        sql = re.sub(call, constant, sql, flags=re.IGNORECASE)
    timeless = structs.replace(definition, settings=structs.replace(definition.settings, sql=sql))
    plan = Plan(spark, timeless)
    try:
        rows = plan.dry_rows()
    except Error:  # The word was a column's name, or the SQL needs it as it is.
        rows = (plan := Plan(spark, definition)).dry_rows()
    return stateful_operators(plan.shaped(rows))


def _shown(operators: list[Operator], with_types: bool) -> str:
    return ", then ".join(operator.shown(with_types=with_types) for operator in operators) or "nothing"
