import base64
import random
import tracemalloc

import pytest

from ppmq.engine.engine import Engine
from ppmq.protocol import deltas
from ppmq.protocol.limits import Limits
from tests.engine.streams import heard, offsets, reader, watcher, with_pattern

# Nothing here depends on the kind of store.
pytestmark = pytest.mark.parametrize("store", ["mem"], indirect=True)

KEPT = {"Size": 100_000}
DOCUMENT = random.Random(1).randbytes(5000).hex()


def routed(*keys):
    return [{"Payload": key, "RouteKey": key} for key in keys]


def test_filters_choose_by_topic_and_route_and_each_frame_names_the_real_topic(store, clock):
    b = with_pattern(store)
    wide, narrow = watcher(b, "chat/#"), watcher(b, "chat/red", route="a/+")
    b.publish(*routed("a/1", "b/1", "a"), topic="chat/red")
    b.publish("blue", topic="chat/blue")
    assert [frame["topic"] for frame in wide.frames] == ["chat/red", "chat/blue"]
    assert (heard(wide), heard(narrow)) == (["a/1", "b/1", "a", "blue"], ["a/1"])
    narrow.ok(command="UNWATCH", topic="chat/red")
    wide.die()
    b.publish(*routed("a/2"), topic="chat/red")
    assert (heard(narrow), b.admin.ok(command="STATS")["watches"]) == ([], 0)


def test_a_watcher_gets_nothing_before_the_commit_and_nothing_from_before_its_watch(harness):
    b = harness()
    early, late = watcher(b), b.connect()
    b.admin.tell(topic="t", messages=[{"Payload": "a"}])
    assert late.tell(command="WATCH", topic="t")["offset"] == 1
    b.admin.tell(topic="t", messages=[{"Payload": "b"}])
    assert not early.frames
    assert (heard(early), heard(late)) == (["a", "b"], ["b"])


@pytest.mark.parametrize("seed", range(4))
def test_no_order_of_stalls_publishes_and_new_watches_leaves_a_gap_or_repeat(harness, seed):
    b, chance, top, starts = harness(History=KEPT), random.Random(seed), 0, {}
    for _ in range(150):
        match chance.randrange(5):
            case 0 if len(starts) < 20:
                caller = b.connect()
                starts[caller] = chance.randint(0, top)
                caller.tell(command="WATCH", topic="t", since={"offset": starts[caller]}, delta=seed % 2 == 1)
            case 1 if starts:
                caller = chance.choice(list(starts))
                caller.stalled = not caller.stalled
                b.engine.wake(caller.client)
            case 2:
                b.turn()
            case _:
                messages = [{"Payload": "x" * chance.choice((1, 20_000))}] * chance.randint(1, 4)
                top = b.admin.tell(topic="t", messages=messages)["offsets"][-1]
    for caller, start in starts.items():
        caller.read_on()
        assert offsets(caller.take()) == list(range(start + 1, top + 1))


def test_a_watcher_that_reads_fast_gains_on_a_busy_publisher(harness):
    b = harness(History=KEPT)
    b.publish("missed")
    caller = b.connect()
    caller.tell(command="WATCH", topic="t", since={"offset": 0})
    for _ in range(3):
        top = b.admin.tell(topic="t", messages=[{"Payload": "x" * 1000}] * 250)["offsets"][-1]
        b.turn()
    assert caller.frames[-1]["messages"][-1]["Offset"] == top


def test_one_who_may_only_read_makes_no_topic_by_watching_it(store, clock):
    b = with_pattern(store)
    caller = watcher(b, "chat/red", reader("chat/#"))
    assert (caller.reply["epoch"], caller.reply["offset"], b.topic("chat/red")) == ("", 0, None)
    b.publish("first", topic="chat/red")
    assert heard(caller) == ["first"]


def test_a_watch_that_is_asked_for_again_starts_afresh(harness):
    b = harness(History=KEPT)
    caller = watcher(b, delta=True)
    b.publish(DOCUMENT)
    caller.ok(command="WATCH", topic="t", delta=True)
    b.publish(DOCUMENT)
    assert heard(caller) == [DOCUMENT] * 2
    caller.stalled = True
    b.publish({"Payload": "value", "Retain": True})
    caller.ok(command="WATCH", topic="t", retained=True)
    caller.read_on()
    assert heard(caller) == ["value", ("end", "t")]


def test_a_watcher_that_lags_past_the_history_is_told_once_and_goes_on(store, clock):
    b = with_pattern(store, History={"Size": 2})
    slow = watcher(b, "chat/+")
    slow.stalled = True
    for payload in "abc":
        b.publish(payload, topic="chat/red")
    b.publish("kept", topic="chat/blue")
    assert (heard(slow), b.engine.state.watchers.index.catching_up) == ([], {})
    slow.read_on()
    b.publish("d", topic="chat/red")
    assert heard(slow) == [("position_lost", "chat/red"), "kept", "d"]


def test_a_watcher_that_lags_on_too_many_topics_loses_its_whole_filter(store, clock):
    b = with_pattern(store, History=KEPT)
    slow = watcher(b, "chat/+")
    slow.stalled = True
    for n in range(300):
        b.admin.tell(topic=f"chat/{n}", messages=[{}])
    b.settle()
    slow.read_on()
    assert heard(slow) == [("position_lost", "chat/+")]


def test_a_watcher_that_lags_is_not_caught_up_from_another_epoch(store, clock):
    b = with_pattern(store, History=KEPT)
    slow = watcher(b, "chat/red")
    slow.stalled = True
    b.publish("old", topic="chat/red")
    b.admin.ok(command="DELETE", topic="chat/red")
    b.publish("new", topic="chat/red")
    slow.read_on()
    assert heard(slow) == [("position_lost", "chat/red")]


def test_a_watch_outlives_an_engine_that_was_thrown_away_and_is_told(harness):
    b = harness()
    caller = watcher(b, presence=True)
    b.engine = Engine(b.store, b.settings, b.clock, b)
    b.engine.connect(caller.client)
    b.settle()
    b.publish("a")
    assert heard(caller) == [("position_lost", "t"), "a"]


def test_permissions_hold_live_in_a_catch_up_and_for_current_values(harness):
    b, access = harness(History=KEPT), reader("t/#", deny=("t/secret",))
    live = watcher(b, "#", access, delta=True)
    b.publish(*({**message, "Retain": True} for message in routed("secret", "open")))
    late, values = watcher(b, "t", access, since={"offset": 0}), watcher(b, "+", access, retained=True)
    assert heard(live) == heard(late) == heard(values)[:-1] == ["open"]
    b.publish({"RouteKey": "secret", "Retain": True})
    assert heard(values) == []


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"topic": "t/#/x"}, "invalid"),
        ({"topic": "t", "route": "a+"}, "invalid"),
        ({"topic": "+", "since": {"offset": 0}}, "invalid"),
        ({"topic": "t", "since": {"offset": 1}}, "position_lost"),
        ({"topic": "t", "since": {"offset": 0}, "retained": True}, "invalid"),
        ({"topic": "t", "info": "x" * 5000}, "too_large"),
        ({"topic": "t", "route": "/" * 32}, "too_large"),
        ({"topic": "t/absent"}, "unknown_topic"),
        ({"topic": "other/+"}, "denied"),
        ({"topic": "$control"}, "denied"),
    ],
)
def test_a_bad_watch_is_refused_and_leaves_nothing(harness, fields, code):
    b = harness()
    assert b.connect(reader("t/#")).ask(command="WATCH", **fields)["code"] == code
    assert b.admin.ok(command="STATS")["watches"] == 0


def test_watches_are_bounded_but_one_may_still_be_replaced(harness):
    b = harness(settings={"limits": Limits(watches=1)})
    caller = watcher(b)
    assert caller.ask(command="WATCH", topic="+")["code"] == "too_large"
    caller.ok(command="WATCH", topic="t")
    b.publish("once")
    assert heard(caller) == ["once"]


def test_a_delta_is_small_and_only_for_one_who_asked_and_has_its_base(harness):
    b = harness()
    plain, early = watcher(b), watcher(b, delta=True)
    b.publish(DOCUMENT, {"Payload": "unlike" * 20, "RouteKey": "elsewhere"})
    late = watcher(b, delta=True)
    b.publish(DOCUMENT + "!", "short")
    *_, edit, short = early.take()
    assert (edit["Base"], len(edit["Delta"]) < 100, short["Payload"]) == (1, True, "short")
    assert deltas.restore(DOCUMENT.encode(), base64.b64decode(edit["Delta"])) == DOCUMENT.encode() + b"!"
    assert heard(late) == heard(plain)[2:] == [DOCUMENT + "!", "short"]


def test_bases_are_kept_until_the_last_watcher_of_deltas_has_left(harness):
    b = harness()
    plain, first, last = watcher(b), watcher(b, delta=True), watcher(b, delta=True)
    tracemalloc.start()
    try:
        b.publish(*({"Payload": DOCUMENT, "RouteKey": str(n)} for n in range(100)))
        first.die()
        b.publish({"Payload": DOCUMENT + "!", "RouteKey": "0"})
        assert "Delta" in last.take()[-1]
        assert len(plain.take()) == 101
        before_bytes, _ = tracemalloc.get_traced_memory()
        last.die()
        assert before_bytes - tracemalloc.get_traced_memory()[0] > 90 * len(DOCUMENT)
    finally:
        tracemalloc.stop()


def test_after_a_lag_the_next_live_payload_is_whole(harness):
    b = harness(History=KEPT)
    steady, slow = watcher(b, delta=True), watcher(b, delta=True)
    for n in range(4):
        slow.stalled = n == 1
        b.publish(f"{DOCUMENT}{n}")
        slow.read_on()
    assert ["Delta" in message for message in steady.take()] == [False, True, True, True]
    assert ["Delta" in message for message in slow.take()] == [False, False, False, True]


def test_the_rest_of_a_burst_goes_whole_and_is_still_the_base_of_what_follows(harness):
    b = harness()
    caller = watcher(b, delta=True)
    b.publish(*[DOCUMENT[:200]] * 2100)
    b.publish(DOCUMENT[:200])
    bases = [message.get("Base") for message in caller.take()]
    assert bases == [None, *range(1, 2001), *[None] * 99, 2100]


def test_control_needs_admin_and_no_wildcard_reaches_it(harness):
    b = harness()
    named, wide = watcher(b, "$control"), watcher(b, "#")
    assert b.connect(reader("#")).ask(command="CONTROL", payload="x")["code"] == "denied"
    assert b.admin.ask(command="WATCH", topic="$control", retained=True)["code"] == "invalid"
    b.admin.ok(command="CONTROL", payload="all")
    b.admin.ok(command="CONTROL", payload="one", node="here")
    assert (heard(named), heard(wide)) == (["all", "one"], [])


def test_the_built_in_topic_is_watched_by_name_and_by_no_wildcard(harness):
    b = harness()
    named, wide = watcher(b, "$mqtt", reader("open/#")), watcher(b, "#")
    b.admin.ok(command="DECLARE", topic="$mqtt")
    b.publish(*({**message, "Retain": True} for message in routed("open/a", "shut/a")), topic="$mqtt")
    assert (heard(named), heard(wide)) == (["open/a"], [])
    assert heard(watcher(b, "+", retained=True)) == [("end", "+")]
