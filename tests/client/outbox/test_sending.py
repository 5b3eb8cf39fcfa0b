import shutil
import signal
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from freezegun import freeze_time

import ppmq
from tests.rig import PATIENCE_S, eventually, payloads


def arrived(daemon, topic="t"):
    return payloads(daemon.connect().subscribe(topic).drain())


def test_what_is_published_while_the_daemon_is_down_arrives_in_order_as_it_was(serve, tmp_path):
    daemon = serve(topic={"Priorities": 2})
    daemon.stop()
    with ppmq.Outbox(tmp_path, daemon.socket) as outbox:
        for number in range(600):
            outbox.publish("t", str(number))
        outbox.publish("t", b"\xff", priority=1, route_key="a/b", tags={"x": "y"})
        assert (outbox.flush(0.05), outbox.pending()) == (False, 601)
        daemon.start()
        assert (outbox.flush(PATIENCE_S), outbox.pending()) == (True, 0)
    *plain, last = daemon.connect().subscribe().drain()
    assert payloads(plain) == [str(number) for number in range(600)]
    assert {"Payload": "/w==", "RouteKey": "a/b", "Tags": {"x": "y"}}.items() <= last.items()


def test_closing_sends_what_it_can_and_the_next_opening_the_rest(serve, tmp_path):
    daemon = serve()
    with ppmq.Outbox(tmp_path, daemon.socket) as outbox:
        outbox.publish("t", "a")
        assert outbox.flush(PATIENCE_S)
        daemon.stop()
        outbox.publish("t", "b")
    with pytest.raises(ppmq.Closed):
        outbox.publish("t", "late")
    daemon.start()
    with ppmq.Outbox(tmp_path, daemon.socket) as outbox:
        outbox.publish("t", "c")
    assert arrived(daemon) == ["a", "b", "c"]


def test_threads_keep_their_order_through_kills_of_the_daemon(serve, tmp_path):
    daemon = serve()
    with ppmq.Outbox(tmp_path, daemon.socket) as outbox, ThreadPoolExecutor() as pool:

        def publish(name):
            for number in range(100):
                outbox.publish("t", f"{name} {number}")

        for names in ("ab", "cd"):
            before = daemon.counts()["enqueued"]
            threads = pool.map(publish, names)
            eventually(lambda before=before: daemon.counts()["enqueued"] > before)
            daemon.restart()
            list(threads)
        assert outbox.flush(PATIENCE_S)
    got = arrived(daemon)
    for name in "abcd":
        assert [text for text in got if text[0] == name] == [f"{name} {number}" for number in range(100)]


def test_a_copy_of_the_folder_that_is_put_back_doubles_nothing_and_hides_nothing(serve, tmp_path):
    daemon = serve()
    daemon.stop()
    with ppmq.Outbox(tmp_path / "live", daemon.socket) as outbox:
        outbox.publish("t", "a")
    shutil.copytree(tmp_path / "live", tmp_path / "copy")
    daemon.start()
    for folder, payload in (("live", "b"), ("copy", "c")):
        with ppmq.Outbox(tmp_path / folder, daemon.socket) as outbox:
            outbox.publish("t", payload)
            assert outbox.flush(PATIENCE_S)
    assert arrived(daemon) == ["a", "b", "c"]


def test_a_ttl_runs_while_the_message_is_in_the_outbox(serve, tmp_path):
    daemon = serve(topic={"Expire": True})
    with ppmq.Outbox(tmp_path, daemon.socket) as outbox:
        with freeze_time(timedelta(days=-2), tick=True):
            outbox.publish("t", "stale", ttl="24h")
            outbox.publish("t", "fresh", ttl="72h")
        assert outbox.flush(PATIENCE_S)
    assert arrived(daemon) == ["fresh"]


def test_a_full_queue_holds_the_rest_back_in_order(serve, tmp_path):
    daemon = serve(topic={"MaxQueued": 3})
    daemon.process.send_signal(signal.SIGSTOP)
    with ppmq.Outbox(tmp_path, daemon.socket) as outbox:
        for payload in "abcde":
            outbox.publish("t", payload)
        daemon.process.send_signal(signal.SIGCONT)
        eventually(lambda: outbox.pending() == 2)
        reader = daemon.connect().subscribe()
        got = reader.drain()
        assert (outbox.flush(PATIENCE_S), outbox.refused()) == (True, [])
    assert payloads(got + reader.drain()) == list("abcde")


def test_a_refused_message_is_kept_apart_and_holds_up_no_other(serve, tmp_path, caplog):
    daemon = serve()
    daemon.stop()
    with ppmq.Outbox(tmp_path, daemon.socket) as outbox:
        outbox.publish("t", "a")
        outbox.publish("t", "s3cret", priority=1)
        outbox.publish("t", "b")
        outbox.publish("later", "s3cret too")
        outbox.publish("t", "c")
        daemon.start()
        assert outbox.flush(PATIENCE_S)
        assert arrived(daemon) == ["a", "b", "c"]
        first, second = outbox.refused()
        assert (first.payload, second.topic) == ("s3cret", "later")
        assert "Priority" in first.reason

        daemon.connect().ok(command="DECLARE", topic="later", subscriber="s")
        assert (outbox.retry_refused(), outbox.flush(PATIENCE_S)) == (2, True)
        assert arrived(daemon, "later") == ["s3cret too"]
        assert (outbox.discard_refused(), outbox.refused()) == (1, [])
    assert "has set aside a message for 'later'" in caplog.text
    assert "s3cret" not in caplog.text


def test_what_no_daemon_would_take_is_refused_at_once(tmp_path):
    with ppmq.Outbox(tmp_path, tmp_path / "no.sock") as outbox:
        for topic, payload, options in [
            ("", "a", {}),
            (None, "a", {}),
            ("t", {}, {}),
            ("t", "a", {"route_key": "a/#"}),
            ("t", "a", {"tags": {"n": 1}}),
        ]:
            with pytest.raises(ppmq.Refused):
                outbox.publish(topic, payload, **options)
        assert outbox.pending() == 0


def test_the_folder_is_private_and_one_that_cannot_be_used_is_named(tmp_path):
    folder, address = tmp_path / "new" / "outbox", tmp_path / "no.sock"
    with ppmq.Outbox(folder, address):
        modes = {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}
        assert (stat.S_IMODE(folder.stat().st_mode), modes) == (0o700, {0o600})
    (folder / "outbox.db").write_text("not a database" * 100)
    for unfit in (folder, folder / "outbox.db"):
        with pytest.raises(ppmq.Error, match=f"cannot use the outbox in '{unfit}'"):
            ppmq.Outbox(unfit, address)


def test_a_backlog_that_is_sent_gives_its_room_back(serve, tmp_path):
    daemon = serve(DataPath="mem")
    daemon.stop()
    with ppmq.Outbox(tmp_path, daemon.socket) as outbox:
        for _ in range(24):
            outbox.publish("t", "x" * 1_000_000)
        daemon.start()
        assert outbox.flush(PATIENCE_S)
        eventually(lambda: sum(path.stat().st_size for path in tmp_path.iterdir()) < 16_000_000)
    assert daemon.counts()["enqueued"] == 24


def test_outboxes_that_are_dropped_unclosed_send_their_messages_and_leave_no_threads(serve, tmp_path):
    def relays():
        return sum(thread.name == "ppmq-outbox" for thread in threading.enumerate())

    daemon = serve()
    daemon.process.send_signal(signal.SIGSTOP)
    for payload in "abcde":
        ppmq.Outbox(tmp_path, daemon.socket).publish("t", payload)
    eventually(lambda: relays() == 1)
    daemon.process.send_signal(signal.SIGCONT)
    eventually(lambda: not relays())
    assert arrived(daemon) == list("abcde")
