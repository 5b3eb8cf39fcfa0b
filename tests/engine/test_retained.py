import random

import pytest

from tests.engine.streams import heard, watcher, with_pattern


def value(key, payload, **fields):
    return {"RouteKey": key, "Payload": payload, "Retain": True, **fields}


def test_an_agent_that_starts_empty_gets_the_bans_in_force_then_changes_and_expiries(harness, clock):
    b = harness(Expire=True)
    b.publish(value("a", "old"), value("b", "lapsed", Expires=b.instant(5)), {"Payload": "no value"})
    b.publish(
        value("a", "new"), value("c", "x" * 5000, Expires=b.instant(60)), value("d", "d"), value("d", "")
    )
    b.connect().subscribe().drain()
    clock.tick(10)
    b.restart()
    agent, plain = watcher(b, retained=True), watcher(b)
    assert heard(agent) == ["new", "x" * 5000, ("end", "t")]
    b.publish(value("a", ""))
    clock.tick(51)
    assert heard(agent) == ["", ("cleared", "a"), ("expired", "c")]
    assert (heard(plain), b.topic()["retained"]) == ([""], 0)


def test_a_renewed_value_keeps_only_its_new_expiry(harness, clock):
    b = harness(Expire=True)
    b.publish(value("a", "first", Expires=b.instant(5)))
    b.publish(value("a", "renewed", Expires=b.instant(60)))
    clock.tick(10)
    assert heard(watcher(b, retained=True)) == ["renewed", ("end", "t")]


def test_a_dashboard_opens_with_the_last_reading_of_each_sensor_that_it_asks_for(store, clock):
    b = with_pattern(store)
    for room in ("hall", "yard"):
        b.publish(value("heat", "stale"), value("damp", "wet"), value("heat", room), topic=f"chat/{room}")
    dashboard = watcher(b, "chat/+", route="heat", retained=True)
    assert [frame["topic"] for frame in dashboard.frames] == ["chat/hall", "chat/yard", "chat/+"]
    assert heard(dashboard) == ["hall", "yard", ("end", "chat/+")]
    b.admin.ok(command="DELETE", topic="chat/hall")
    assert heard(dashboard) == [("position_lost", "chat/+")]
    assert heard(watcher(b, "#", route="heat", retained=True)) == ["yard", ("end", "#")]


def test_a_removal_that_a_lagging_watcher_missed_is_a_lost_position(harness):
    b = harness(History={"Size": 9})
    slow = watcher(b, retained=True)
    b.publish(value("a", "ban"))
    slow.stalled = True
    b.publish(value("a", ""))
    slow.read_on()
    assert heard(slow) == [("end", "t"), "ban", ("position_lost", "t")]


@pytest.mark.parametrize("seed", range(3))
def test_changes_in_the_middle_of_a_long_listing_leave_the_right_values(harness, seed):
    b, chance, mirror = harness(), random.Random(seed), {}
    truth = {f"k{n}": "x" * 2000 for n in range(600)}
    b.publish(*(value(*pair) for pair in truth.items()))
    agent = b.connect()
    agent.tell(command="WATCH", topic="t", retained=True)
    for turn in range(30):
        changes = [(f"k{chance.randrange(700)}", chance.choice(("", str(turn)))) for _ in range(20)]
        b.admin.tell(topic="t", messages=[value(*pair) for pair in changes])
        truth |= changes
        b.turn()
    assert sum(bool(frame.get("retained")) for frame in agent.frames) > 5
    for frame in agent.frames:
        mirror |= {m["RouteKey"]: m["Payload"] for m in frame.get("messages", ()) if m["Payload"]}
        for gone in frame.get("removed", ()):
            mirror.pop(gone["RouteKey"], None)
    assert mirror == {key: payload for key, payload in truth.items() if payload}


def test_a_value_that_is_set_and_cleared_in_one_frame_is_told_as_removed(harness):
    b = harness()
    agent = watcher(b, retained=True)
    b.publish(value("a", "ban"), value("a", ""))
    assert heard(agent) == [("end", "t"), "ban", "", ("cleared", "a")]
