"""Runs a file's lines through a pipeline, without a daemon and without writing anything."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from ppmq.config.pipelines import PipelineSettings
from ppmq.spark.launch import temporary_spark
from ppmq.spark.pipelines.checks import check_definition, naming
from ppmq.spark.pipelines.plan import Plan, as_json
from ppmq.spark.samples import file_samples


@dataclass
class Reject:
    line: int
    reason: str
    payload: str


@dataclass
class Outcome:
    lines: int
    rows: list[str]  # Each is a JSON object.
    rejects: list[Reject]


def try_sample(pipelines: Sequence[PipelineSettings], file: Path) -> dict[str, Outcome]:
    """The lines are one batch of the first topic in `From`, after which every window closes."""
    messages, outcomes = file_samples(file), {}
    with temporary_spark() as spark:
        for pipeline in pipelines:
            definition, _ = check_definition(spark, pipeline, None)
            with naming(pipeline):
                plan = Plan(spark, definition)
                fields, reasons = plan.parser.parse(messages)
                parsed = pa.table(plan.parser.batch(pipeline.sources[0], messages, fields, reasons))
                tables = {
                    name: plan.spark.createDataFrame(
                        definition.lookup(name).read(), definition.table_columns(name)
                    )
                    for name in pipeline.tables
                }
                rows = plan.rows(plan.spark.createDataFrame(parsed, plan.parser.schema), tables)
                texts = [text for (text,) in rows.select(as_json()).collect()]
            rejects = [
                Reject(messages[row].offset, reasons[row], messages[row].text()) for row in sorted(reasons)
            ]
            outcomes[pipeline.name] = Outcome(len(messages), texts, rejects)
    return outcomes
