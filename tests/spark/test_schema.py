"""From a payload to its row, or to the reason why it has none."""

from datetime import UTC, date, datetime
from decimal import Decimal

from pyspark.sql.types import DataType, StringType, StructField

from ppmq.spark.columns import Stored
from ppmq.spark.parsing.payloads import PROBLEM, Splitter
from ppmq.spark.parsing.schema import REASON, convert, typed_column

MOMENT = datetime(2026, 3, 3, 6, 25, 2, tzinfo=UTC)


def parsed(spark, schema, payloads, pattern=None):
    """For each payload, its reason, or else its fields that are not null."""
    fields = DataType.fromDDL(schema).fields
    splitter = Splitter([], fields, pattern)
    batch = splitter("t", [Stored("k", payload, 1, "") for payload in payloads])
    split = spark.createDataFrame([tuple(row.values()) for row in batch.to_pylist()], splitter.schema)
    outcomes = {}
    for payload, row in zip(payloads, convert(split, fields).toArrow().to_pylist(), strict=True):
        values = {field.name: row[typed_column(index)] for index, field in enumerate(fields)}
        outcomes[payload] = row[REASON] or {
            name: value for name, value in values.items() if value is not None
        }
    return outcomes


def test_json_fits_whole_or_gets_a_reason_and_leaves_its_neighbours_alone(spark):
    schema = "n INT, s STRING, at TIMESTAMP, list ARRAY<INT>, price DECIMAL(22, 2), ok BOOLEAN, day DATE"
    cases = {
        '{"n":1,"other":2}': {"n": 1},
        "not json": "the payload is not a JSON object",
        "": "the payload is not a JSON object",
        "[1]": "the payload is not a JSON object",
        '{"n":1} {"n":2}': "the payload is not a JSON object",
        '{"s":' + "[" * 100_000: "the payload is not a JSON object",
        '\ufeff{"n":"404"}': {"n": 404},
        "{}": "the payload has none of the Schema's columns",
        '{"n":404.5}': "n is not of type INT",
        '{"n":2147483648}': "n is not of type INT",
        '{"ok":"perhaps"}': "ok is not of type BOOLEAN",
        '{"s":"é","ok":false}': {"s": "é", "ok": False},
        '{"s":{"a":[1.10,true]}}': {"s": '{"a":[1.10,true]}'},
        '{"price":12345678901234567890.12}': {"price": Decimal("12345678901234567890.12")},
        '{"list":[1,2]}': {"list": [1, 2]},
        '{"list":[1,"x"]}': "list is not of type ARRAY<INT>",
        '{"list":"[1],\\"whole\\":[2]"}': "list is not of type ARRAY<INT>",
        '{"at":"2026-03-03T07:25:02+01:00"}': {"at": MOMENT},
        '{"at":1772519102}': {"at": MOMENT},
        '{"at":1772519102000}': "at is not of type TIMESTAMP",
        '{"at":"soon"}': "at is not of type TIMESTAMP",
        '{"at":"07:25:02"}': "at is not of type TIMESTAMP",
        '{"at":-1000}': "at is not of type TIMESTAMP",
        '{"day":"2026-03-03"}': {"day": date(2026, 3, 3)},
        '{"day":2051}': "day is not of type DATE",
    }
    assert parsed(spark, schema, list(cases)) == cases


def test_no_depth_of_nesting_stops_the_reader():
    depths = range(1, 2000)
    page = [Stored("k", '{"s":' + "[" * depth + "1.5" + "]" * depth + "}", 1, "") for depth in depths]
    batch = Splitter([], [StructField("s", StringType())], None)("t", page)
    texts, problems = batch[0].to_pylist(), batch[PROBLEM].to_pylist()
    assert texts[0] == "[1.5]"
    assert [text is None for text in texts] == [problem is not None for problem in problems]


def test_a_pattern_fills_the_schema_from_its_groups(spark):
    cases = {
        "404 [03/Mar/2026:07:25:02 +0100]\r\n": {"n": 404, "at": MOMENT},
        "200": {"n": 200},
        "teapot": "n is not of type INT",
        "200 [99/Mar/2026:07:25:02 +0100]": "at is not of type TIMESTAMP",
        " [03/Mar/2026:07:25:02 +0100]": "n is missing",
        "?": "the payload does not match the Pattern",
    }
    pattern = r"^(?<n>\w+)?(?: \[(?P<at>.*)\])?$"
    assert parsed(spark, "n INT NOT NULL, at TIMESTAMP", list(cases), pattern) == cases
