"""From a payload to its row, or to the reason why it has none."""

import json
from base64 import b64encode
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from pyspark.sql.types import DataType, StringType, StructField, TimeType

from ppmq.spark.columns import Stored
from ppmq.spark.parsing.payloads import REASON, Parser, RowFormat, typed_fields
from ppmq.spark.parsing.times import find_zone, read_time
from ppmq.spark.parsing.values import Rules

pytestmark = pytest.mark.usefixtures("spark")  # Spark parses a Schema.

MOMENT = datetime(2026, 3, 3, 6, 25, 2, tzinfo=UTC)
PUBLISHED = "2026-03-03T09:00:00.000000Z"


def message(payload):
    if isinstance(payload, bytes):
        return Stored("k", b64encode(payload).decode(), 1, PUBLISHED, encoding="base64")
    return Stored("k", payload, 1, PUBLISHED)


def parsed(schema, payloads, pattern=None, **rules):
    """For each payload, its reason, or else its fields that are not null. Its neighbours change nothing."""
    fields = DataType.fromDDL(schema).fields
    parser = Parser(RowFormat(fields, pattern, Rules(**rules), uses_value=False))
    rows = parser("t", list(map(message, payloads))).to_pylist()
    assert rows == [parser("t", [message(payload)]).to_pylist()[0] for payload in payloads]
    return {
        payload: row.pop(REASON)
        or {field.name: value for field, value in zip(fields, row.values(), strict=True) if value is not None}
        for payload, row in zip(payloads, rows, strict=True)
    }


def test_json_fits_whole_or_gets_a_reason():
    cases = {
        '{"n":1,"other":2}': {"n": 1},
        "not json": "the payload is not a JSON object",
        "": "the payload is not a JSON object",
        "[1]": "the payload is not a JSON object",
        '{"n":1} {"n":2}': "the payload is not a JSON object",
        '{"s":' + "[" * 100_000: "the payload is not a JSON object",
        '\ufeff{"n":"404"}': {"n": 404},
        "{}": "the payload has none of the Schema's columns",
        '{"list":[1,"2"]}': {"list": [1, 2]},
        '{"list":[1,"x"]}': "list is not of type INT",
        '{"list":"[1],\\"whole\\":[2]"}': "list is not of type ARRAY<INT>",
        '{"e":{"m":1}}': "e.n is missing",
    }
    assert parsed("n INT, s STRING, list ARRAY<INT>, e STRUCT<n: INT NOT NULL>", list(cases)) == cases


def test_junk_in_a_field_that_the_schema_does_not_name_is_passed_over():
    junk = ['"\\ud83d"', "NaN", "-Infinity", "1e999", '"a\tb"', '{"\\udc00":1}']
    cases = {f'{{"agent":{value},"s":"é"}}': {"s": "é"} for value in junk}
    cases[b'{"agent":"caf\xe9","s":"ok"}'] = {"s": "ok"}
    cases |= dict.fromkeys(['{"s":"\\ud83d"}', b'{"s":"caf\xe9"}'], "s is not valid Unicode")
    assert parsed("s STRING", list(cases)) == cases


@pytest.mark.parametrize(
    ("kind", "written", "expected"),
    [
        ("INT", '"404"', 404),
        ("INT", "404.0", 404),
        ("INT", '"null"', None),
        ("INT", '"-"', None),
        ("INT", "-999", None),
        ("INT", "404.5", "is not of type INT"),
        ("INT", "2147483648", "is not of type INT"),
        ("INT", "true", "is not of type INT"),
        ("INT", '"1_000"', "is not of type INT"),
        ("DOUBLE", '"0.5"', 0.5),
        ("FLOAT", "1e300", "is not of type FLOAT"),
        ("DECIMAL(22, 2)", "12345678901234567890.12", Decimal("12345678901234567890.12")),
        ("DECIMAL(3, 2)", "10", "is not of type DECIMAL(3,2)"),
        ("BOOLEAN", '"no"', False),
        ("BOOLEAN", '"perhaps"', "is not of type BOOLEAN"),
        ("STRING", '{"a":[1.10,true]}', '{"a":[1.10,true]}'),
        ("STRING", '"-"', None),
        ("INTERVAL DAY", '"soon"', "is not of type INTERVAL DAY"),
        ("INTERVAL DAY", "106751992", "is not of type INTERVAL DAY"),  # Spark would make it negative.
        ("BINARY", '"é"', "é".encode()),
        ("TIMESTAMP", '"2026-03-03T07:25:02+01:00"', MOMENT),
        ("TIMESTAMP", '"2026-3-3 7:25:02 Europe/Berlin"', MOMENT),
        ("TIMESTAMP", '"2026-03-03 15:25:02"', MOMENT),
        ("TIMESTAMP", '"03/Mar/2026:07:25:02 +0100"', MOMENT),
        ("TIMESTAMP", "1772519102.5", MOMENT.replace(microsecond=500_000)),
        ("TIMESTAMP", "1772519102000", "without Formats: {PATH: epoch_ms}"),
        ("TIMESTAMP", '"1772519102000000000"', "without Formats: {PATH: epoch_ns}"),
        ("TIMESTAMP", '"20240310"', 'without Formats: {PATH: "%Y%m%d"}'),
        ("TIMESTAMP", '"07:25:02"', 'without Formats: {PATH: "%H:%M:%S"}'),
        ("TIMESTAMP", '"Mar  3 07:25:02"', "without Formats: {PATH: syslog}"),
        ("TIMESTAMP", "60", datetime(1970, 1, 1, 0, 1, tzinfo=UTC)),
        ("TIMESTAMP", "32503680000", datetime(3000, 1, 1, tzinfo=UTC)),
        ("TIMESTAMP", "10032024", "without Formats: {PATH: epoch_s}"),
        ("TIMESTAMP", '"072502"', "without Formats: {PATH: epoch_s}"),
        ("TIMESTAMP", "2024", "without Formats: {PATH: epoch_s}"),
        ("TIMESTAMP", '"2026-03-03 07:25:02 soon"', "is not of type TIMESTAMP"),
        ("TIMESTAMP_NTZ", '"2026-03-03 06:25:02"', MOMENT.replace(tzinfo=None)),
        ("DATE", '"2026-03-03"', date(2026, 3, 3)),
        ("DATE", '"01/02/2024"', 'without Formats: {PATH: "%d/%m/%Y"} or {PATH: "%m/%d/%Y"}'),
    ],
)
def test_a_value_converts_alike_at_every_depth(kind, written, expected):
    schema = f"top {kind}, e STRUCT<v: {kind}>, list ARRAY<{kind}>, map MAP<STRING, {kind}>, n INT"
    places = {
        "top": ('"top":%s', lambda row: row.get("top")),
        "e.v": ('"e":{"v":%s}', lambda row: row["e"]["v"]),
        "list": ('"list":[%s]', lambda row: row["list"][0]),
        "map": ('"map":{"k":%s}', lambda row: dict(row["map"])["k"]),
    }
    for path, (template, value_of) in places.items():
        payload = f'{{"n":1,{template % written}}}'
        (outcome,) = parsed(schema, [payload], nulls=frozenset({"-", "-999"}), zone="Asia/Tokyo").values()
        if isinstance(outcome, str):
            assert outcome.startswith(f"{path} is not of type")
            assert outcome.endswith(expected.replace("PATH", path))
        else:
            assert value_of(outcome) == expected


INTERVAL_TEXTS = (
    *("", "soon", "3", " -3 ", "+3", "1.5", "1.1234567891", "1-2", "-1-11", "1-12", "178956970-7"),
    *("178956970-8", "106751991", "9223372036854.775807", "9223372036854.775808", "9" * 30),
    *("1 02", "1 24", "1 02:03", "1 02:03:04.5", "1 02:60:04", "25:03", "7:25", "07:25:02.123456789"),
    *("07:25:60", "T07:25:02", "7:25:02 PM", "12:00:00 am", "13:00:00 PM", "interval -'3' day"),
    *("INTERVAL '1-2' YEAR TO MONTH", "INTERVAL '1 02:03:04' DAY TO SECOND", "interval", "1 fortnight"),
    *("interval 1 Year - 2 weeks 3 days", "-1.5 seconds 4 hours", "1.5 days", "3000000000 days", "\u0663"),
)


@pytest.mark.parametrize(
    "kind",
    [
        *("INTERVAL", "INTERVAL YEAR TO MONTH", "INTERVAL MONTH", "INTERVAL DAY", "INTERVAL DAY TO HOUR"),
        *("INTERVAL DAY TO SECOND", "INTERVAL HOUR TO MINUTE", "INTERVAL SECOND", "TIME"),
    ],
)
def test_an_interval_or_time_is_what_spark_casts_it_to_or_else_malformed(session, kind):
    session.conf.set("spark.sql.timeType.enabled", "true")
    column = StructField("v", TimeType() if kind == "TIME" else DataType.fromDDL(f"v {kind}")[0].dataType)
    parser = Parser(RowFormat([column, StructField("text", StringType())]))
    page = [message(json.dumps({"v": text, "text": text})) for text in INTERVAL_TEXTS]
    rows = session.createDataFrame(pa.table(parser("t", page)), parser.schema)
    rows = rows.select(*typed_fields(parser.format), REASON)
    rows = rows.selectExpr("text", "string(v)", f"string(try_cast(trim(text) AS {kind}))", REASON).collect()
    assert {row[0]: row[1] for row in rows} == {row[0]: row[2] for row in rows}
    assert {(row[1] is None, row[3] is None) for row in rows} == {(True, False), (False, True)}


def test_a_format_reaches_into_structs_and_arrays():
    payload = json.dumps({"e": [{"t": 1772519102000}]})
    assert parsed("e ARRAY<STRUCT<t: TIMESTAMP>>", [payload], formats={"e.t": "epoch_ms"}) == {
        payload: {"e": [{"t": MOMENT}]}
    }


@pytest.mark.parametrize(
    ("text", "format", "published", "expected"),
    [
        ("1772519102123", "epoch_ms", "2026-03-03T09", "2026-03-03T06:25:02.123Z"),
        ("1772519102123456789", "epoch_ns", "2026-03-03T09", "2026-03-03T06:25:02.123456Z"),
        ("60", "epoch_s", "2026-03-03T09", "1970-01-01T00:01:00Z"),
        ("Mar  3 07:25:02", "syslog", "2026-03-03T09", "2026-03-03T06:25:02Z"),
        ("Dec 31 23:59:59", "syslog", "2027-01-01T00", "2026-12-31T22:59:59Z"),
        ("Jan  1 00:00:05", "syslog", "2026-12-31T22", "2026-12-31T23:00:05Z"),
        ("Feb 29 12:00:00", "syslog", "2026-03-03T09", "2024-02-29T11:00:00Z"),
        ("2026-03-03T07:25:02+01:00", "syslog", "2026-03-03T09", "2026-03-03T06:25:02Z"),
        ("20240710", "%Y%m%d", "2026-03-03T09", "2024-07-09T22:00:00Z"),
        ("23:59:00", "%H:%M:%S", "2026-03-02T23", "2026-03-02T22:59:00Z"),
        ("29.02. 12:00", "%d.%m. %H:%M", "2026-03-03T09", "2024-02-29T11:00:00Z"),
        ("03 Mar 2026 06:25 GMT", "%d %b %Y %H:%M %Z", "2026-03-03T09", "2026-03-03T06:25:00Z"),
    ],
)
def test_a_format_reads_its_times_and_takes_what_they_lack_from_publishing(text, format, published, expected):
    assert read_time(text, format, find_zone("Europe/Berlin"), published) == datetime.fromisoformat(expected)


def test_milliseconds_do_not_pass_for_seconds_even_when_those_are_declared():
    (reason,) = parsed("t TIMESTAMP", ['{"t":1772519102000}'], formats={"t": "epoch_s"}).values()
    assert reason.endswith("{t: epoch_ms}")


def test_no_depth_of_nesting_stops_the_reader():
    page = [message('{"s":' + "[" * depth + "1.5" + "]" * depth + "}") for depth in range(1, 2000)]
    batch = Parser(RowFormat([StructField("s", StringType())]))("t", page)
    texts, reasons = batch[0].to_pylist(), batch[REASON].to_pylist()
    assert texts[0] == "[1.5]"
    assert [text is None for text in texts] == [reason is not None for reason in reasons]


def test_a_pattern_fills_the_schema_from_its_groups():
    cases = {
        "404 [03/Mar/2026:07:25:02 +0100]\r\n": {"n": 404, "at": MOMENT},
        "200": {"n": 200},
        "teapot": "n is not of type INT",
        "200 [99/Mar/2026:07:25:02 +0100]": "at is not of type TIMESTAMP",
        " [03/Mar/2026:07:25:02 +0100]": "n is missing",
        "?": "the payload does not match the Pattern",
    }
    pattern = r"^(?<n>\w+)?(?: \[(?P<at>.*)\])?$"
    assert parsed("n INT NOT NULL, at TIMESTAMP", list(cases), pattern) == cases
