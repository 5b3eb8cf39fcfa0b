"""What the engine does for pipelines: their health, REWIND, LIMITS, and reading in runs."""

import pytest
from msgspec import structs

from ppmq.config.options import topic_options
from ppmq.config.pipelines import Destination, PipelineSettings
from ppmq.config.settings import Settings
from ppmq.engine.core.access import Access
from tests.engine.harness import EngineHarness, HandClock

PIPELINE = PipelineSettings("p", ("t", "u"), Destination(parquet="table"))
WHERE = {"topic": "t", "cursor": "p"}
FAILED = {"state": "failed", "topics": ["t", "u"], "error": "cannot cast 'secret'", "error_ns": 10**9}


@pytest.fixture
def harness():
    topics = topic_options("t", {"History": {"Size": 3}}), topic_options("u", {})
    patterns = (structs.replace(topic_options("made", {"MaxQueued": 7}), name="made/#"),)
    settings = Settings("unused.sock", "mem", topics=topics, patterns=patterns, pipelines=(PIPELINE,))
    return EngineHarness(settings, clock=HandClock())


def seen(caller, **fields):
    topic = caller.ok(command="STATS", **fields)["topics"]["t"]
    return topic["cursors"]["p"]["health"], topic["trouble"]


def test_a_pipeline_that_falls_silent_is_down_and_one_that_has_stopped_is_not(harness):
    assert seen(harness.admin)[0]["state"] == "stopped"
    for state, later, troubles in (("running", "down", 1), ("stopped", "stopped", 0)):
        harness.admin.ok(command="REPORT", **WHERE, health={"state": state, "read": 5})
        assert seen(harness.admin)[0].items() >= {"state": state, "read": 5}.items()
        harness.clock.tick(16)
        health, trouble = seen(harness.admin)
        assert (health["state"], len(trouble)) == (later, troubles)


def test_an_errors_text_goes_only_to_those_who_may_read_all_of_the_pipelines_topics(harness):
    harness.admin.ok(command="REPORT", **WHERE, health=FAILED)
    assert seen(harness.admin)[1] == ["pipeline 'p' has failed: cannot cast 'secret'"]
    for rights in ({}, {"subscribe": ("t/#",)}, {"subscribe": ("#",), "deny": ("u/x",)}, {"admin": True}):
        health, trouble = seen(harness.connect(Access("ann", monitor=True, **rights)))
        assert (health["error"], trouble) == (None, ["pipeline 'p' has failed"])
    harness.admin.ok(command="REPORT", **WHERE, health=FAILED | {"topics": ["t", "not in the config"]})
    assert seen(harness.admin)[0]["error"] is None


def test_the_last_error_and_batch_outlast_the_process_and_the_daemon(harness):
    harness.admin.ok(command="REPORT", **WHERE, health=FAILED | {"last_batch_ns": 10**9})
    harness.admin.ok(command="REPORT", **WHERE, health={"state": "running", "topics": ["t", "u"]})
    harness.publish("makes the turn sync")
    harness.restart()
    health, trouble = seen(harness.admin)
    assert (health["error"], health["last_batch"], trouble) == (
        FAILED["error"],
        "1970-01-01T00:00:01.000000Z",
        [],
    )


def test_a_cursor_moves_back_only_over_what_the_log_holds_and_then_holds_that(harness):
    for payload in "abcde":
        harness.publish(payload)
    harness.admin.ok(command="ADVANCE", **WHERE, offset=5)
    harness.admin.ok(command="REWIND", **WHERE, offset=2, dry_run=True)
    assert harness.topic()["cursors"]["p"]["offset"] == 5
    harness.admin.ok(command="REWIND", **WHERE, offset=2)
    harness.admin.ok(command="FORGET", topic="t")
    harness.restart()
    assert [
        each["Payload"]
        for each in harness.admin.ok(command="READ", topic="t", since={"offset": 2})["messages"]
    ] == list("cde")
    harness.admin.ok(command="ADVANCE", **WHERE, offset=5)
    assert harness.admin.ask(command="REWIND", **WHERE, offset=2)["code"] == "position_lost"


def test_limits_come_from_a_pattern_or_a_declaration(harness):
    harness.admin.ok(command="DECLARE", topic="declared", options={"MaxQueued": 9})
    limits = [
        harness.admin.ok(command="LIMITS", topic=name)["max_queued"] for name in ("t", "made/a", "declared")
    ]
    assert limits == [None, 7, 9]


def test_runs_say_what_the_messages_would_and_only_to_a_reader_of_the_whole_topic(harness):
    harness.publish("a", 'b"\n', "c")
    harness.publish("")
    harness.publish({"Payload": "routed", "RouteKey": "r"})
    whole = harness.admin.ok(command="READ", topic="t", since={"offset": 1})["messages"]
    page = harness.admin.ok(command="READ", topic="t", since={"offset": 1}, runs=True)
    assert [
        (f"{run['KeyPrefix']}{offset}", offset, run["Time"], payload)
        for run in page["runs"]
        for offset, payload in enumerate(run["Payloads"], run["Offset"])
    ] == [(each["Key"], each["Offset"], each["Time"], each["Payload"]) for each in whole[:3]]
    assert (page["messages"], page["last"], page["more"]) == ([], 4, True)
    assert (
        harness.admin.ok(command="READ", topic="t", since={"offset": 4}, runs=True)["messages"] == whole[3:]
    )
    limited = harness.connect(Access("ann", subscribe=("t/r",))).ok(command="READ", topic="t", runs=True)
    assert (limited["messages"], limited.get("runs")) == (whole[3:], None)
