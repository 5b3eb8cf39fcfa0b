import pytest

from tests.engine.streams import offsets, reader
from tests.rig import payloads


def history(caller, **fields):
    return caller.ask(command="HISTORY", topic="t", **fields)


def kept(b):
    return payloads(history(b.admin)["messages"])


def test_history_keeps_the_latest_by_size_after_acks_and_over_a_restart(harness):
    b = harness(History={"Size": 3})
    b.publish(*"abcde")
    assert len(b.connect().subscribe().drain()) == 5
    b.restart()
    b.publish("f")
    assert kept(b) == list("def")


def test_history_ages_out_by_itself_also_while_the_daemon_is_down(harness, clock):
    b = harness(History={"TTL": "1m"})
    for payload in "abc":
        b.publish(payload)
        clock.tick(20)
    b.connect().subscribe().drain()
    clock.tick(1)
    b.settle()
    assert b.topic()["history"] == 2
    clock.tick(60)
    b.restart()
    assert (b.topic()["history"], b.topic()["bytes"], b.topic()["offset"]) == (0, 0, 3)


def test_history_has_every_message_as_published_whatever_the_queue_did(harness):
    b = harness(History={"Size": 9}, Dedupe=True, Priorities=2, Expire=True)
    late = {"Key": "k", "Payload": "a", "Priority": 1, "Tags": {"x": "y"}, "Delay": "1h"}
    b.publish(
        late,
        {"Key": "k", "Payload": "b"},
        {"Payload": "c", "Expires": b.instant(-1)},
        identify=True,
        info=[1],
    )
    first, *_ = messages = history(b.admin)["messages"]
    assert payloads(messages) == list("abc")
    assert (first["Tags"], first["Time"]) == ({"x": "y"}, "2030-01-01T00:00:00.000000Z")
    assert first["Publisher"]["info"] == [1]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("limit", "route"), [(None, "#"), (70, "#"), (7, "odd"), (None, "odd")])
def test_pages_join_into_the_whole_history(harness, reverse, limit, route):
    b, seen, since, pages = harness(History={"Size": 500}), [], None, 0
    for start in range(1, 601, 100):
        b.publish(*({"Payload": "x" * 5000, "RouteKey": "odd" * (n % 2)} for n in range(start, start + 100)))
    while pages == 0 or since:
        page = history(b.admin, since=since, limit=limit, reverse=reverse, route=route)
        assert len(page["messages"]) <= (limit or 250)
        seen, pages = seen + offsets(page["messages"]), pages + 1
        since = {"offset": page["last"], "epoch": page["epoch"]} if page["more"] else None
    assert seen == sorted(range(101, 601, 1 if route == "#" else 2), reverse=reverse)


def test_a_limit_counts_only_what_the_reader_gets(harness):
    b = harness(History={"Size": 99})
    b.publish(*({"Payload": key, "RouteKey": key} for key in "abbbabbba"))
    page = history(b.connect(reader("t/#", deny=("t/b",))), limit=2)
    assert (offsets(page["messages"]), page["last"], page["more"]) == ([1, 5], 5, True)
    assert history(b.connect(reader("other/#")))["code"] == "denied"


def test_a_position_outside_the_history_or_of_another_epoch_is_lost(harness):
    b = harness(History={"Size": 2})
    b.publish(*"abcd")
    codes = [history(b.admin, since={"offset": n}).get("code") for n in (-1, 1, 2, 4, 5)]
    assert codes == ["position_lost", "position_lost", None, None, "position_lost"]
    assert history(b.admin, since={"offset": 3, "epoch": "other"})["code"] == "position_lost"
    position = history(b.admin, limit=0)
    assert (position["offset"], position["first"], position["messages"]) == (4, 3, [])


def test_forget_needs_admin_and_leaves_queues_offsets_and_the_epoch(harness):
    b = harness(History={"Size": 9})
    epoch = b.publish("a", "b")["epoch"]
    assert b.connect(reader("#")).ask(command="FORGET", topic="t")["code"] == "denied"
    b.admin.ok(command="FORGET", topic="t")
    b.restart()
    assert kept(b) == []
    assert payloads(b.connect().subscribe().drain()) == ["a", "b"]
    assert b.topic()["bytes"] == 0
    assert b.publish("c") == {"ok": True, "epoch": epoch, "offsets": [3]}
    assert kept(b) == ["c"]


def test_a_publish_may_ask_for_less_history_but_not_for_more(harness, clock):
    b = harness(History={"Size": 5, "TTL": "1h"})
    b.publish(*"abcd", history={"size": 2, "ttl": "1s"})
    assert kept(b) == ["c", "d"]
    clock.tick(2)
    assert kept(b) == []
    for wish in ({"history": {"size": 6}}, {"history": {"ttl": "2h"}}, {"idempotency_ttl": "6m"}):
        assert b.admin.ask(topic="t", messages=[{}], **wish)["code"] == "invalid"


def test_a_publish_may_shorten_its_idempotency(harness, clock):
    b, message = harness(), {"IdempotencyKey": "k"}
    b.publish(message, idempotency_ttl="2s")
    assert b.publish(message)["duplicates"] == [0]
    clock.tick(3)
    assert b.publish(message)["offsets"] == [2]
