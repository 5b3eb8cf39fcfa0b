import pytest

from ppmq.engine.core.access import Access


def keyed(key, **fields):
    return {"Key": key, "Payload": "x", **fields}


def why(b, key, caller=None):
    return (caller or b.admin).ok(command="WHY", topic="t", keys=[key])["subscribers"]["s"]


def only(b, key):
    [message] = why(b, key)["messages"]
    return message


@pytest.mark.parametrize("dedupe", [True, False])
def test_it_counts_those_ahead_across_priorities_and_pages(harness, dedupe):
    b = harness(Dedupe=dedupe, Priorities=2, subscriber={"BatchSize": 10})
    b.publish(*(keyed(f"k{n}", Priority=1) for n in range(2500)), keyed("urgent"))
    assert (only(b, "urgent")["ahead"], only(b, "k2100")["ahead"], only(b, 2101)["ahead"]) == (0, 2101, 2101)
    assert list(why(b, "k0")["hindrances"]) == ["no_worker"]
    b.connect().subscribe()
    assert only(b, "k2100")["ahead"] == 2091
    assert why(b, "k0")["hindrances"] == {}
    assert why(b, "k21000")["messages"] == []


def test_it_follows_a_message_through_every_state(harness, clock):
    b = harness(AckRetry="5m", MaxAttempts=2, RetryDelays=["1m"])
    b.publish(keyed("k", Delay="1h"))
    assert (only(b, "k")["state"], only(b, "k")["due"]) == ("delayed", "2030-01-01T01:00:00.000000Z")
    clock.tick(3601)
    worker = b.connect().subscribe()
    clock.tick(120)
    flying = only(b, "k")
    assert (flying["state"], flying["since"][11:19], flying["deadline"][11:19]) == (
        ("in_flight", "01:00:01", "01:05:01")
    )
    assert why(b, "k")["hindrances"]["no_ack"].startswith("no ack for 2 min")
    worker.nack(worker.take(), reason="first")
    assert only(b, "k").items() >= {"state": "delayed", "attempts": 1, "reason": "first"}.items()
    clock.tick(61)
    worker.nack(worker.take(), reason="second")
    assert only(b, "k").items() >= {"state": "dead", "attempts": 2, "reason": "second"}.items()
    assert b.admin.ok(command="STATS", dead=True)["topics"]["t"]["subscribers"]["s"]["dead_reasons"] == (
        {"second": 1}
    )


def test_it_shows_both_versions_of_a_key_that_is_in_flight(harness):
    b = harness(Dedupe=True)
    b.publish(keyed("k"))
    b.connect().subscribe()
    b.publish(keyed("k"))
    found = [(m["offset"], m["state"], m.get("old")) for m in why(b, "k")["messages"]]
    assert found == [(1, "in_flight", True), (2, "ready", None)]


def test_a_search_leaps_over_records_but_misses_nothing(harness):
    b, odd = harness(Dedupe=True), 'é "\\'
    b.publish(*(keyed(f"k{n}") for n in range(3000)))
    b.publish(keyed("k1500"))
    found = b.admin.ok(command="PEEK", topic="t", subscriber="s", keys=["absent", "k1500", "k2999", 7])
    assert [message["Offset"] for message in found["messages"]] == [7, 3001, 3000]
    assert b.admin.ok(command="PURGE", topic="t", subscriber="s", keys=["absent", odd])["count"] == 0


def test_many_messages_may_have_one_given_key(harness):
    b, odd = harness(), 'é "\\'
    b.publish(*(keyed(odd if n % 200 == 199 else "other") for n in range(2400)))
    found = why(b, odd)
    assert [message["offset"] for message in found["messages"]] == list(range(200, 2001, 200))
    assert found["more"]


def test_it_tells_only_of_what_the_client_could_receive(harness):
    b = harness()
    b.publish(keyed("k", RouteKey="secret"), keyed("k", RouteKey="open"))
    worker = b.connect(Access("w", subscribers=("s",), deny=("t/secret",)))
    assert [message["offset"] for message in why(b, "k", worker)["messages"]] == [2]
    other = b.connect(Access("o", subscribers=("other",)))
    assert other.ok(command="WHY", topic="t", keys=["k"])["subscribers"] == {}
    assert b.connect(Access("m", monitor=True)).ask(command="WHY", topic="t", keys=["k"])["code"] == "denied"
    assert b.admin.ask(command="WHY", topic="t")["code"] == "invalid"


def test_the_oldest_is_of_any_priority_and_not_one_that_is_delayed(harness, clock):
    b = harness(Priorities=2, MaxQueued=3)
    b.publish(keyed("delayed", Delay="1h"))
    assert b.topic()["subscribers"]["s"]["oldest"] is None
    for priority in (1, 0):
        clock.tick(10)
        b.publish(keyed("k", Priority=priority))
    queue = b.topic()["subscribers"]["s"]
    assert (queue["oldest"], list(queue["trouble"])) == (10, ["no_worker", "full"])
