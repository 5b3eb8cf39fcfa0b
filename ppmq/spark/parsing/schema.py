"""A pipeline's Schema: converts each field to its type, and says why a payload does not fit."""

import operator
from functools import reduce

from pyspark.sql import Column, DataFrame, types
from pyspark.sql import functions as F

from ppmq.config.pipelines import PipelineSettings, compile_pattern
from ppmq.protocol.errors import Error, quoted
from ppmq.spark.failures import attributed_to
from ppmq.spark.parsing.payloads import NESTED, PROBLEM, field_column, mismatch

REASON = "_reason"  # why the message does not fit, or null
_ACCESS_LOG_TIME = "dd/MMM/yyyy:HH:mm:ss Z"
# Spark would also take 07:25 as that time today, and a bare number as a year.
_WHOLE_DATE = r"^\s*\d{4}-\d\d?-\d"


def typed_column(index: int) -> str:
    return f"_typed{index}"


def parse_schema(pipeline: PipelineSettings) -> list[types.StructField]:
    if pipeline.schema is None:
        return []
    with attributed_to("Schema"):
        schema = types.DataType.fromDDL(pipeline.schema.strip().rstrip(","))
    if not isinstance(schema, types.StructType) or not schema.fields:
        raise Error("Schema: write each column's name and type, as in `ip STRING, status INT`")
    names = [name.lower() for name in schema.names]
    groups = pipeline.pattern and [name.lower() for name in compile_pattern(pipeline.pattern).groupindex]
    for name in schema.names:
        if names.count(name.lower()) > 1:
            raise Error(f"Schema: column {quoted(name)} is there twice")
        if groups is not None and name.lower() not in groups:
            raise Error(f"Pattern: no group fills column {quoted(name)}; write one like (?P<{name}>\\S+)")
    return schema.fields


def convert(split: DataFrame, fields: list[types.StructField]) -> DataFrame:
    """Add a typed column for each field, and REASON. Nothing here raises, lest it stop the query for good."""
    reason = F.when(F.col(PROBLEM).isNotNull(), F.col(PROBLEM))
    texts = [F.col(field_column(index)) for index in range(len(fields))]
    if fields:
        absent = reduce(operator.and_, (text.isNull() for text in texts))
        reason = reason.when(absent, "the payload has none of the Schema's columns")
    for index, (field, text) in enumerate(zip(fields, texts, strict=True)):
        if not field.nullable:
            reason = reason.when(text.isNull(), f"{field.name} is missing")
        unfit = text.isNotNull() & F.col(typed_column(index)).isNull()
        reason = reason.when(unfit, mismatch(field))
    typed = (
        _converted(text, field.dataType).alias(typed_column(index))
        for index, (field, text) in enumerate(zip(fields, texts, strict=True))
    )
    return split.select("*", *typed).withColumn(REASON, reason)


def _converted(text: Column, kind: types.DataType) -> Column:
    if isinstance(kind, NESTED):
        # from_json nulls the parts that do not fit, and only a struct's corrupt-record column tells.
        wrapper = types.StructType().add("whole", kind).add("corrupt", types.StringType())
        parsed = F.from_json(
            F.concat(F.lit('{"whole":'), text, F.lit("}")), wrapper, {"columnNameOfCorruptRecord": "corrupt"}
        )
        return F.when(parsed["corrupt"].isNull(), parsed["whole"])
    if isinstance(kind, types.TimestampType):
        # Milliseconds overflow this decimal, and so are refused instead of read as a far-off year.
        unix_seconds = text.try_cast("decimal(17,6)").try_cast(kind)
        return (
            F.when(text.rlike(r"^[0-9.]+$"), unix_seconds)
            .when(text.rlike(r"^\d\d/"), F.try_to_timestamp(text, F.lit(_ACCESS_LOG_TIME)))
            .when(text.rlike(_WHOLE_DATE), text.try_cast(kind))
        )
    if isinstance(kind, types.DateType | types.TimestampNTZType):
        return F.when(text.rlike(_WHOLE_DATE), text.try_cast(kind))
    return text.try_cast(kind)
