import threading
import tracemalloc

import pytest
from msgspec import json

import ppmq
from ppmq.client.core.channel import Channel
from ppmq.client.core.watching import Watching, WatchOptions
from ppmq.client.endpoint import Endpoint
from ppmq.protocol import deltas
from tests.rig import PATIENCE_S, eventually

KEPT = {"History": {"Size": 100_000, "TTL": "1h"}}
DOCUMENT = "".join(f"{n * 7919 % 10007:x} ż " for n in range(1500))


@pytest.fixture
def daemon(serve):
    return serve(
        Topics=[{"Name": "t", "Expire": True, **KEPT}, {"Name": "bare"}],
        Patterns=[{"Name": "chat/+", **KEPT}],
    )


def take(stream, count):
    """Return the events, with each message replaced by its payload."""
    events = [stream.get(PATIENCE_S) for _ in range(count)]
    return [event.payload if isinstance(event, ppmq.LoggedMessage) else event for event in events]


def test_history_reads_both_ways_over_many_pages(daemon, connect):
    mq, offsets = connect(daemon.socket), lambda stream: [message.offset for message in stream]
    mq.publish_many("t", (ppmq.Outgoing("x" * 10_000, route_key=f"r/{n % 100}") for n in range(1, 301)))
    assert offsets(mq.history("t")) == list(range(1, 301))
    assert offsets(mq.history("t", reverse=True, limit=250)) == list(range(300, 50, -1))
    assert offsets(mq.history("t", since=mq.position("t"), reverse=True, limit=2)) == [299, 298]
    assert offsets(mq.history("t", since=297)) == [298, 299, 300]
    assert offsets(mq.history("t", route="r/7", limit=3)) == [7, 107, 207]
    assert offsets(mq.history("t", limit=0)) == offsets(mq.history("chat/new")) == []
    with pytest.raises(ppmq.Refused, match="since is"):
        mq.history("t", since="7")


def test_history_outlasts_a_restart_ends_where_it_began_and_hides_no_gap(daemon, connect):
    mq = connect(daemon.socket)
    mq.publish_many("t", ["x" * 10_000] * 300)
    whole, forwards, backwards = mq.history("t"), mq.history("t"), mq.history("t", reverse=True)
    daemon.restart()
    mq.publish("t", "later")
    assert [message.offset for message in whole] == list(range(1, 301))
    mq.forget("t")
    assert 0 < len(list(backwards)) < 300
    with pytest.raises(ppmq.Refused, match="cannot be read"):
        list(forwards)


def test_history_gives_up_on_a_daemon_that_stays_away(daemon, connect):
    connect(daemon.socket).publish_many("t", ["x" * 10_000] * 150)
    history = connect(daemon.socket, timeout=0.7).history("t")
    daemon.stop()
    with pytest.raises(ppmq.Unavailable):
        list(history)


def test_a_publish_sets_its_publisher_history_and_idempotency(daemon, connect):
    mq = connect(daemon.socket)
    mq.publish_many("t", ["a", "c"], info={"name": "ann"}, history_size=1, history_ttl=60, tags={"k": "v"})
    [message] = mq.history("t")
    assert (message.payload, message.tags, message.publisher.info) == ("c", {"k": "v"}, {"name": "ann"})
    assert message.time.tzinfo
    published = mq.publish("t", "d", identify=True, idempotency_key="k", idempotency_ttl="1ms")
    assert next(mq.history("t", since=message.position)).publisher.client == message.publisher.client
    assert eventually(lambda: mq.publish("t", "e", idempotency_key="k").offset > published.offset)
    assert next(mq.history("t", since=published)).publisher is None
    with pytest.raises(ppmq.Refused, match=r"history\.ttl"):
        mq.publish("t", "f", history_ttl="2h")


def test_a_watch_has_no_gap_or_repeat_over_kills_while_publishing_goes_on(daemon, connect):
    watch, seen = connect(daemon.socket).watch("t", delta=True), []
    expected = [f"{n} {DOCUMENT[:300]}" for n in range(300)]
    with ppmq.connect(daemon.socket) as mq:
        flow = threading.Thread(target=lambda: [mq.publish("t", payload) for payload in expected])
        flow.start()
        for _ in range(2):
            seen += take(watch, 20)
            daemon.restart()
        flow.join()
        mq.publish("t", "end")
    assert seen + take(watch, 261) == [*expected, "end"]


def test_what_cannot_be_recovered_is_told_as_lost_and_the_watch_goes_on(daemon, connect):
    mq = connect(daemon.socket)
    gone = mq.publish("bare", "a")
    mq.publish("bare", "b")
    late, wide, idle = mq.watch("bare", since=gone), mq.watch("chat/+"), mq.watch("bare")
    assert take(late, 1) == [ppmq.Lost("bare")]
    late.close()
    daemon.restart()
    assert take(wide, 1) == [ppmq.Lost("chat/+")]
    eventually(lambda: mq.presence("bare"))
    mq.publish("bare", "c")
    mq.publish("chat/red", "d")
    assert take(idle, 1) == ["c"]
    assert wide.get(PATIENCE_S).topic == "chat/red"


def test_a_watch_from_the_position_of_an_unmade_topic_misses_nothing(daemon, connect):
    mq = connect(daemon.socket)
    position = mq.position("chat/new")
    early = mq.watch("chat/new", since=position)
    mq.publish("chat/new", "a")
    assert take(early, 1) == take(mq.watch("chat/new", since=position), 1) == ["a"]
    with pytest.raises(ppmq.Refused, match="no topic"):
        mq.watch("absent")


def test_a_program_that_does_not_read_catches_up_or_is_told(daemon, connect):
    mq, payloads = connect(daemon.socket), [f"{n:x<200000}" for n in range(120)]
    kept, bare = mq.watch("t"), mq.watch("bare")
    for topic in ("t", "bare"):
        mq.publish_many(topic, payloads)
    assert take(kept, 120) == payloads
    seen = []
    while (event := take(bare, 1)[0]) != ppmq.Lost("bare"):
        seen.append(event)
    assert seen == payloads[: len(seen)]


def test_retained_values_come_first_then_changes_and_all_again_after_a_restart(daemon, connect):
    mq = connect(daemon.socket)
    mq.publish_many("t", [ppmq.Outgoing(name, route_key=name, retain=True) for name in "ab"])
    watch = mq.watch("t", retained=True)
    assert take(watch, 3) == ["a", "b", ppmq.Listed("t")]
    mq.publish("t", "", route_key="a", retain=True)
    mq.publish("t", "c", retain=True, ttl=0.05)
    assert take(watch, 4) == ["", ppmq.Removed("t", "a", "cleared"), "c", ppmq.Removed("t", None, "expired")]
    daemon.restart()
    assert take(watch, 3) == [ppmq.Lost("t"), "b", ppmq.Listed("t")]
    with pytest.raises(ppmq.Refused, match="not both"):
        mq.watch("t", retained=True, since=1)


def test_deltas_are_restored_unseen_for_text_and_bytes_at_many_addresses(daemon, connect):
    mq = connect(daemon.socket)
    watch, sent = mq.watch("t", delta=True), []
    for turn in range(3):  # This is more than either side remembers.
        for n in (*range(450), 449, 448):
            payload = f"{turn} {n} {DOCUMENT}"
            sent.append((str(n), payload.encode() + b"\xff" if n % 2 else payload))
    mq.publish_many("t", (ppmq.Outgoing(payload, route_key=key) for key, payload in sent))
    assert take(watch, len(sent)) == [payload for _, payload in sent]


def test_presence_tells_who_is_there_and_who_left_during_a_break(daemon, connect):
    mq, guest = connect(daemon.socket), daemon.connect()
    guest.ok(command="WATCH", topic="t", info="early")
    watch = mq.watch("t", presence=True, info="host")
    mq.watch("+", info="passing").close()
    assert [(type(event), event.who.info) for event in take(watch, 3)] == [
        (ppmq.Joined, "early"),
        (ppmq.Joined, "passing"),
        (ppmq.Left, "passing"),
    ]
    assert {who.info for who in mq.presence("t")} == {"early", "host"}
    daemon.restart()
    [event] = take(watch, 1)
    assert (type(event), event.who.info) == (ppmq.Left, "early")


def test_control_reaches_those_who_watch_for_it(daemon, connect):
    mq = connect(daemon.socket)
    watch = mq.watch("$control")
    mq.control("flush")
    assert take(watch, 1) == ["flush"]
    with pytest.raises(ppmq.Refused, match="no node"):
        mq.control("flush", node="elsewhere")


def delta_watch(*frames, epoch="e", offset=5):
    """Make a watch with no socket, as if the daemon had accepted it and sent these frames."""
    channel = Channel(Endpoint("/a"), None)
    channel.listener = watch = Watching(channel, WatchOptions("t", "#", False, True, False, None), None)
    channel.opened()
    channel.take_output()
    channel.received(json.Encoder().encode_lines([{"id": 1, "epoch": epoch, "offset": offset}, *frames]))
    return watch


def live(**message):
    return {"topic": "t", "epoch": "e", "messages": [message]}


def test_a_watch_that_the_daemon_broke_asks_again_and_ignores_the_old_ones_frames():
    error = {"code": "position_lost", "message": "the store was opened again"}
    watch = delta_watch({"topic": "t", "error": error}, live(Offset=7))
    assert json.decode(watch.channel.take_output())["since"] == {"epoch": "e", "offset": 5}
    assert not watch.has_more()


def test_a_delta_without_its_base_is_told_as_lost_and_the_watch_starts_whole():
    watch = delta_watch(live(Offset=6, Payload="other"), live(Offset=7, Delta="AAAA", Base=2))
    assert (watch.pop().payload, watch.pop()) == ("other", ppmq.Lost("t"))
    assert json.decode(watch.channel.take_output())["since"] == {"epoch": "e", "offset": 7}


def test_unread_deltas_stay_small():
    whole = DOCUMENT * 50
    same = deltas.difference(whole.encode(), whole.encode())
    frames = [live(Offset=6, Payload=whole), *(live(Offset=n + 1, Delta=same, Base=n) for n in range(6, 106))]
    tracemalloc.start()
    try:
        watch = delta_watch(*frames)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 20 * len(whole)
    assert all(watch.pop().payload == whole for _ in frames)


def test_a_break_in_the_watch_of_an_unmade_topic_is_told_as_lost():
    watch = delta_watch(epoch="", offset=0)
    watch.channel.lost(None)
    watch.channel.opened()
    assert json.decode(watch.channel.take_output())["since"] == {"epoch": "", "offset": 0}
    watch.channel.received(b'{"id":2,"epoch":"","offset":0}\n')
    assert watch.pop() == ppmq.Lost("t")
