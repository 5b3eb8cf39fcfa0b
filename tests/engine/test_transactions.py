"""Prepared publishes."""

from ppmq.config.settings import TransactionSettings
from tests.rig import payloads, to_messages


def prepare(b, *items, name="x", **fields):
    return b.admin.ask(command="PREPARE", transaction=name, topic="t", messages=to_messages(items), **fields)


def decide(b, command, name="x", **fields):
    return b.admin.ask(command=command, transaction=name, **fields)


def states(b):
    return [entry["state"] for entry in b.admin.ok(command="TRANSACTIONS")["transactions"]]


def test_prepared_messages_are_unseen_until_a_commit_which_may_be_repeated(harness):
    b = harness()
    prepare(b, "a")
    prepare(b, "b")
    b.restart()
    worker = b.connect().subscribe()
    assert worker.take() == []
    assert decide(b, "COMMIT")["ok"]
    assert payloads(worker.drain()) == ["a", "b"]
    b.restart()
    assert (decide(b, "COMMIT")["ok"], b.counts()) == (True, {"acked": 2})


def test_a_rollback_leaves_no_message_and_cannot_be_reversed(harness):
    b = harness()
    prepare(b, "a rare payload")
    assert [decide(b, "ROLLBACK")["ok"] for _ in range(2)] == [True, True]
    assert (decide(b, "COMMIT")["code"], prepare(b, "late")["code"]) == ("conflict", "conflict")
    assert not any(b"a rare payload" in value for value in b.stored().values())
    assert decide(b, "COMMIT", "other")["code"] == "unknown_transaction"


def test_a_commit_publishes_the_named_parts_alone_each_as_last_prepared(harness):
    b = harness()
    for part, payload in [("one", "first try"), ("failed", "failed"), ("two", "two"), ("one", "one")]:
        prepare(b, payload, part=part)
    assert decide(b, "COMMIT", parts=["two", "missing"])["code"] == "invalid"
    decide(b, "COMMIT", parts=["two", "one"])
    assert payloads(b.connect().subscribe().drain()) == ["two", "one"]


def test_room_is_reserved_so_that_a_commit_is_never_refused(harness):
    b = harness(MaxQueued=2)
    prepare(b, "a", "b")
    b.restart()
    assert b.admin.ask(topic="t", messages=[{"Payload": "c"}])["code"] == "queue_full"
    assert prepare(b, "c", name="other")["code"] == "queue_full"
    assert (decide(b, "COMMIT")["ok"], b.counts()) == (True, {"ready": 2})


def test_a_large_commit_that_a_kill_cuts_short_is_finished_at_the_start(harness):
    b = harness({"BatchSize": 1000})
    for part in range(5):
        prepare(b, *(str(1000 * part + number) for number in range(1000)))
    assert b.engine.resume(b.admin.tell(id=1, command="COMMIT", transaction="x")) is None
    b.turn()
    b.restart()
    assert payloads(b.connect().subscribe().drain()) == list(map(str, range(5000)))


def test_a_producers_number_commits_once_under_any_name(harness):
    b = harness()
    for name in ("first", "replay", "changed"):
        prepare(b, name, name=name)
    batch = {"producer": "p", "sequence": 7}
    decide(b, "COMMIT", "first", digest="d", **batch)
    assert decide(b, "COMMIT", "replay", digest="d", **batch)["duplicate"]
    assert decide(b, "COMMIT", "changed", digest="other", **batch)["code"] == "conflict"
    assert payloads(b.connect().subscribe().drain()) == ["first"]


def test_after_its_timeout_the_group_is_asked_with_backoff_and_then_it_is_parked(harness, clock):
    b = harness(settings={"transactions": TransactionSettings(check_delays_ns=(10**9, 60 * 10**9))})
    prepare(b, "a", group="shop", timeout="10s")
    b.restart()
    member, stranger = b.connect(), b.connect()
    member.ok(command="JOIN", group="shop")
    stranger.ok(command="JOIN", group="other")
    asked = []
    for wait_s in (9, 1.5, 1.5, 30, 31, 10**6):
        clock.tick(wait_s)
        b.settle()
        asked.append(len(member.frames))
    assert (asked, member.frames[0], list(stranger.frames)) == (
        [0, 1, 2, 2, 3, 3],
        {"check": "x", "group": "shop"},
        [],
    )
    assert (states(b), b.counts()) == (["parked"], {})
    decide(b, "COMMIT")
    assert (states(b), b.counts()) == ([], {"ready": 1})


def test_a_producer_that_comes_back_is_asked_about_what_was_parked(harness, clock):
    b = harness(settings={"transactions": TransactionSettings(check_delays_ns=())})
    prepare(b, "a", group="shop")
    clock.tick(61)
    b.restart()
    member = b.connect()
    member.ok(command="JOIN", group="shop")
    assert list(member.frames) == [{"check": "x", "group": "shop"}]


def test_what_many_transactions_leave_is_wiped_as_fast_as_they_come(harness):
    b = harness()
    for turn in range(20):
        for name in (f"{turn}.{number}" for number in range(20)):
            b.admin.tell(command="PREPARE", transaction=name, topic="t", messages=to_messages("a"))
            b.admin.tell(command="ROLLBACK", transaction=name)
        b.turn()
    assert not b.engine.state.context.background
