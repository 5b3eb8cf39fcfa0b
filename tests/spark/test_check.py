"""What `ppmq pipeline` finds before anything runs."""

import json

import pytest
from click.testing import CliRunner

import ppmq
from ppmq.cli.pipeline import command
from ppmq.config.errors import ConfigError
from ppmq.spark.columns import check_sink_schema
from ppmq.spark.connector.options import Options

GOOD = {"Name": "p", "From": "in", "Schema": "ip STRING, n INT", "To": {"Topic": "out"}}
COUNT = "SELECT ip, count(*) AS hits FROM messages GROUP BY ip"


@pytest.fixture
def check_verb(runner, tmp_path):
    def invoke(*words, **pipeline):
        config = tmp_path / "ppmq.yaml"
        settings = {
            "ServerSocket": "none.sock",
            "DataPath": "data",
            "Topics": [{"Name": "in"}, {"Name": "out"}],
            "Pipelines": [GOOD | pipeline],
        }
        config.write_text(json.dumps(settings))
        return CliRunner().invoke(command, [*words, "--config", str(config)], catch_exceptions=False).stdout

    return invoke


def test_check_shows_the_columns_without_a_daemon(check_verb):
    assert check_verb("check", Sql=COUNT) == "p: in -> out (ip STRING, hits BIGINT)\n"
    assert json.loads(check_verb("check", "--json", Sql=COUNT)) == {"p": {"ip": "STRING", "hits": "BIGINT"}}


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ({"Sql": "SELECT ipp FROM messages"}, "Sql: .*`ipp`.*`ip`"),
        ({"Sql": "SELEC ip FROM messages"}, "Sql: Syntax error"),
        ({"Sql": "CREATE TABLE t AS SELECT 1"}, "Sql: Syntax error"),
        ({"Sql": "SELECT 1"}, "must select FROM messages"),
        ({"Sql": "SELECT ip, ip FROM messages"}, "two columns are named 'ip'"),
        ({"Sql": "SELECT ip FROM messages ORDER BY ip"}, "Sorting is not supported"),
        ({"Sql": COUNT, "To": {"Parquet": "table"}}, "set a Watermark"),
        ({"Schema": "ip STRIN"}, "Schema: .*STRIN"),
        ({"Pattern": r"(?<ip>\S+)"}, "no group fills column 'n'"),
        ({"Watermark": {"Column": "n", "Delay": "1m"}}, "column 'n' is int, not a timestamp"),
        ({"TimeZone": "Mars/Olympus"}, "TimeZone: .*Mars/Olympus"),
        ({"To": {"Topic": "outt"}}, "no topic 'outt'; did you mean 'out'"),
        ({"To": {"Topic": "in"}}, "would never end"),
        ({"To": {"Topic": "out", "Key": "id"}}, "To.Key: there is no column 'id'"),
        ({"To": {"Topic": "out", "Priority": "ip"}}, "not an integer"),
        ({"To": {"Topic": "out", "Expires": "timestamp"}}, "Expire: true"),
        ({"To": {"Parquet": "table", "Retain": True}}, "are for a Topic"),
        ({"To": {"Parquet": "table", "PartitionBy": ["day"]}}, "no column 'day'"),
        ({"To": {"Parquet": "table"}, "Checkpoint": "table/c"}, "inside the Parquet folder"),
        ({"To": {"Parquet": "s3://bucket/table"}}, "not a URL"),
        ({"To": {"Delta": "gs://bucket/table"}}, "or s3://"),
        ({"To": {"Delta": "table", "PartitionBy": ["ip"], "Keep": "9d"}}, "needs a DATE column"),
        ({"To": {"Parquet": "table", "PartitionBy": ["ip"], "Keep": "9d"}}, "needs Delta"),
        ({"To": {"Delta": "table"}, "Schema": "v ARRAY<VARIANT>"}, "which Delta cannot hold"),
        ({"To": {"Delta": "table", "PartitionBy": ["b"]}, "Schema": "b BINARY"}, "'b' is binary"),
        ({"To": {"Delta": "a%20b"}}, "deltalake would read '%20' as an escape"),
        ({"From": ["in", "in"]}, "different topics"),
        ({"From": ["in", "inn"]}, "reads topic 'inn'; did you mean 'in'"),
        ({"Formats": {"n": "epoch_ms"}}, "no TIMESTAMP or DATE named 'n'"),
        ({"Formats": {"n": "yyyy-MM-dd"}}, "nor a strptime pattern"),
        ({"Formats": ["epoch_ms"]}, "expected names and values"),
        ({"Tables": {"t": {"Csv": "a", "Json": "b"}}}, "takes one of"),
        ({"Tables": {"messages": {"Csv": "a"}}}, "not `messages`"),
    ],
)
def test_a_fault_is_named_in_one_line(check_verb, fault, complaint):
    with pytest.raises(ConfigError, match=complaint) as raised:
        check_verb("check", **fault)
    assert "\n" not in str(raised.value)


def test_a_slip_in_a_pipelines_name_gets_a_hint(check_verb):
    with pytest.raises(ConfigError, match="no pipeline 'archiv'; did you mean 'archive'"):
        check_verb("run", "archiv", Name="archive")


def test_without_java_it_names_the_remedy(check_verb, monkeypatch, tmp_path):
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    with pytest.raises(ppmq.Error, match=r"Spark needs Java 17.*unset JAVA_HOME"):
        check_verb("check")


@pytest.mark.parametrize(
    ("option", "complaint"),
    [
        ({"topic": ""}, "name the topic"),
        ({"startingOffset": "latest"}, "did you mean 'startingOffsets'"),
        ({"startingOffsets": "first"}, "earliest, latest or a whole number"),
        ({"maxOffsetsPerTrigger": "0"}, "a whole number from 1"),
        ({"failOnDataLoss": "no"}, "true or false"),
        ({"startingTimestamp": "yesterday"}, "Unix milliseconds"),
        ({"subscribePattern": "a.*"}, "would choose other rows; use topic"),
        ({"startingOffsetsByTimestamp": "{}"}, "use startingTimestamp"),
    ],
)
def test_a_wrong_option_of_the_format_is_named(option, complaint):
    with pytest.raises(ppmq.Error, match=complaint):
        Options({"topic": "t", **option}).read_spec(daemon=None)


def test_an_option_of_kafkas_that_chooses_no_rows_gets_a_warning(capsys):
    Options({"topic": "t", "kafka.sasl.jaas.config": "secret", "minOffsetsPerTrigger": "5"})
    assert capsys.readouterr().err.splitlines() == [
        f"ppmq: option {name!r} is Kafka's, and is ignored"
        for name in ("kafka.sasl.jaas.config", "minoffsetspertrigger")
    ]


def test_an_old_pyspark_is_named(check_verb, monkeypatch):
    monkeypatch.setattr("pyspark.version.__version__", "4.1.3")
    for use in (lambda: check_verb("check"), lambda: ppmq.spark.register(None)):
        with pytest.raises(ppmq.Error, match=r"needs PySpark 4\.2 or later, and this is 4\.1\.3"):
            use()


@pytest.mark.parametrize(
    ("columns", "complaint"),
    [
        ("key STRING", "need a column `value`"),
        ("value INT", "cast it to string"),
        ("value STRING, hits INT", "no place for column 'hits'"),
    ],
)
def test_rows_that_are_no_messages_are_refused(spark, columns, complaint):
    with pytest.raises(ppmq.Error, match=complaint):
        check_sink_schema(spark.createDataFrame([], columns).schema)
