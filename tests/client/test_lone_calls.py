"""While a program makes one call at a time, each caller reads its own reply, and the thread sleeps."""

import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import ppmq
from ppmq.client.core.channel import Channel
from ppmq.client.sync import driver
from tests.rig import PATIENCE_S, eventually, payloads


@pytest.fixture
def daemon(serve):
    return serve()


@pytest.fixture
def warmed(monkeypatch):
    """Return clients whose next caller reads. A caller that nobody wakes hangs here, and so fails."""
    monkeypatch.setattr(driver, "_CALLER_SECONDS", 10 * PATIENCE_S)
    clients = []

    def connect(address, timeout=None):
        clients.append(mq := ppmq.connect(address, timeout=timeout))
        for _ in range(driver._LONE_CALLS + 2):
            mq.request(None)
        return mq

    yield connect
    for mq in clients:
        mq.close()


def stored(daemon):
    return payloads(daemon.connect().subscribe().drain())


def test_the_caller_reads_its_own_replies(daemon, warmed, monkeypatch):
    mq, readers, real = warmed(daemon.socket), [], Channel.received

    def received(channel, data):
        readers.append(threading.current_thread())
        real(channel, data)

    monkeypatch.setattr(Channel, "received", received)
    assert [mq.publish("t", "a").offset for _ in range(100)] == list(range(1, 101))
    assert readers.count(threading.current_thread()) >= 95  # The thread may still be on its way out at first.


def test_a_reply_longer_than_the_callers_read_arrives_whole(daemon, warmed):
    mq, payload = warmed(daemon.socket), "x" * 20 * driver._CALLER_BYTES
    mq.publish("t", payload)
    assert [message.payload for message in mq.peek("t", "s")] == [payload]


def test_a_lost_reply_doubles_nothing(daemon, warmed, relay):
    between = relay(daemon)
    mq = warmed(between.address)
    between.replies_to_lose = 1
    assert mq.publish("t", "a").offset == 1
    assert (between.requests.count(b'"receipt"'), stored(daemon)) == (2, ["a"])


def test_a_restart_between_calls_is_noticed_before_the_next(daemon, warmed):
    mq = warmed(daemon.socket)
    daemon.restart()
    assert mq.purge("t", "s") == 0  # PURGE is never resent, so it would fail on the old connection.


def test_a_timeout_holds_and_the_late_reply_is_not_taken_for_the_next(daemon, warmed):
    mq = warmed(daemon.socket, timeout=1)
    daemon.process.send_signal(signal.SIGSTOP)
    with pytest.raises(ppmq.Unavailable) as failure:
        mq.publish("t", "a")
    daemon.process.send_signal(signal.SIGCONT)
    assert (failure.value.uncertain, mq.publish("t", "b").offset) == (True, 2)


def test_closing_wakes_a_caller_that_is_reading(daemon, warmed):
    mq = warmed(daemon.socket)
    daemon.process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as threads:
        publishing = threads.submit(mq.publish, "t", "a")
        eventually(lambda: mq._driver._polled_call)
        mq.close()
        assert isinstance(publishing.exception(PATIENCE_S), ppmq.Unavailable)


def test_a_signal_handler_may_publish_while_its_thread_waits_for_a_reply(daemon, warmed):
    mq = warmed(daemon.socket)

    def on_signal(*_):
        daemon.process.send_signal(signal.SIGCONT)
        mq.publish("t", "inner")

    def interrupt():
        eventually(lambda: mq._driver._polled_call)
        with mq._driver.lock:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, on_signal)
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        threading.Thread(target=interrupt).start()
        mq.publish("t", "outer")
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert stored(daemon) == ["outer", "inner"]


def test_ctrl_c_in_the_middle_of_a_read_leaves_the_connection_usable(daemon, warmed, monkeypatch):
    mq = warmed(daemon.socket)
    real, interrupted = Channel.received, []

    def received(channel, data):
        if not interrupted and threading.current_thread() is threading.main_thread():
            interrupted.append(data)
            raise KeyboardInterrupt
        real(channel, data)

    monkeypatch.setattr(Channel, "received", received)
    for _ in range(20):
        with suppress(KeyboardInterrupt):
            mq.publish("t", "a")
    assert (len(interrupted), mq.publish("t", "b").offset) == (1, 21)


def test_publish_many_goes_on_while_its_iterable_is_slow(daemon, warmed):
    def messages():
        yield from "abc"
        eventually(lambda: daemon.counts()["ready"] == 3)

    assert warmed(daemon.socket).publish_many("t", messages()) == 3


def test_threads_that_come_and_go_each_get_their_own_replies(daemon, warmed):
    mq, chance, offsets = warmed(daemon.socket), random.Random(1), {}

    def publish(name, count):
        for number in range(count):
            offsets[f"{name} {number}"] = mq.publish("t", f"{name} {number}").offset

    with ThreadPoolExecutor() as threads:
        for burst in range(30):
            counts = [chance.randint(8, 16), chance.randint(0, 2), chance.randint(0, 2)]
            list(threads.map(publish, [f"{burst}{name}" for name in "abc"], counts, timeout=PATIENCE_S))
    assert stored(daemon) == sorted(offsets, key=offsets.get)
