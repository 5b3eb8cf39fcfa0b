import signal
import subprocess
import sys

import pytest

import ppmq
from tests.rig import PATIENCE_S, payloads

KILLED_PRODUCER = """if True:
    import os, signal, sys, threading, ppmq
    from ppmq.client.outbox.spool import Spool

    folder, method, moment = sys.argv[1:]
    owner = ppmq.Client if method == "request" else Spool
    real = getattr(owner, method)

    def dying(*arguments, **keywords):
        if moment == "after":
            real(*arguments, **keywords)
        os.kill(os.getpid(), signal.SIGKILL)

    outbox = ppmq.Outbox(folder)
    outbox.publish("t", "before")
    outbox.flush()
    setattr(owner, method, dying)
    outbox.publish("t", "during")
    threading.Event().wait()
"""
# This runs the daemon a month ahead, when all that it remembers only for a while has expired.
A_MONTH_LATER = """if True:
    import time
    from ppmq.cli import main

    real = time.time_ns
    time.time_ns = lambda: real() + 30 * 86400 * 10**9
    time.time = lambda: time.time_ns() / 1e9
    main()
"""
FORKING_PRODUCER = """if True:
    import itertools, os, sys, ppmq

    outbox = ppmq.Outbox(sys.argv[1])
    outbox.publish("t", "parent 0")
    for name in "abc":
        if not os.fork():
            for number in range(50):
                outbox.publish("t", f"{name} {number}")
            os._exit(0)
    for _ in "abc":
        assert os.wait()[1] == 0
    outbox.publish("t", "parent 1")
"""
SIGNALLED_PRODUCER = """if True:
    import signal, sys, ppmq
    from persistqueue import SQLiteQueue

    def on_signal(*_):
        try:
            exec(f"outbox.{sys.argv[2]}")
        except ppmq.Error as error:
            sys.exit(3 if "signal handler" in str(error) else 1)

    real = SQLiteQueue.put
    SQLiteQueue.put = lambda *arguments: (real(*arguments), signal.raise_signal(signal.SIGUSR1))
    signal.signal(signal.SIGUSR1, on_signal)
    outbox = ppmq.Outbox(sys.argv[1])
    outbox.publish("t", "a")
"""
STARVED_PRODUCER = """if True:
    import errno, socket, sys, ppmq

    def fail_once(**_):
        socket.socketpair = real
        raise OSError(errno.EMFILE, "Too many open files")

    real, socket.socketpair = socket.socketpair, fail_once
    outbox = ppmq.Outbox(sys.argv[1])
    outbox.publish("t", "a")
    assert outbox.flush(20) and socket.socketpair is real
"""


def produce(daemon, source, *arguments):
    command = [sys.executable, "-c", source, *arguments]
    return subprocess.run(command, env=daemon.env, timeout=PATIENCE_S).returncode


def finish(daemon, folder):
    """Flush the outbox, and return all payloads that arrived."""
    with ppmq.Outbox(folder, daemon.socket) as outbox:
        outbox.publish("t", "after")
        assert (outbox.flush(PATIENCE_S), outbox.refused()) == (True, [])
    return payloads(daemon.connect().subscribe().drain())


@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.parametrize("method", ["put", "request", "remove_through"])
def test_a_producer_that_is_killed_at_any_step_loses_and_doubles_nothing(serve, tmp_path, method, moment):
    daemon = serve()
    assert produce(daemon, KILLED_PRODUCER, tmp_path, method, moment) == -signal.SIGKILL
    stored = [] if (method, moment) == ("put", "before") else ["during"]
    assert finish(daemon, tmp_path) == ["before", *stored, "after"]


def test_a_resend_after_a_month_is_known_as_one(serve, tmp_path):
    daemon = serve()
    keyed = {"Payload": "keyed", "IdempotencyKey": "k"}
    daemon.connect().publish(keyed)
    assert produce(daemon, KILLED_PRODUCER, tmp_path, "request", "after") == -signal.SIGKILL
    assert payloads(daemon.connect().subscribe().drain()) == ["keyed", "before", "during"]
    daemon.stop(signal.SIGTERM)
    daemon.start([sys.executable, "-c", A_MONTH_LATER]).connect().publish(keyed)
    assert finish(daemon, tmp_path) == ["keyed", "after"]


@pytest.mark.parametrize("is_down", [False, True])
def test_forked_processes_share_an_outbox_and_each_keeps_its_order(serve, tmp_path, is_down):
    daemon = serve()
    if is_down:
        daemon.stop()
    assert produce(daemon, FORKING_PRODUCER, tmp_path) == 0
    if is_down:
        daemon.start()
    first, *middle, last, _ = finish(daemon, tmp_path)
    assert (first, last) == ("parent 0", "parent 1")
    assert sorted(middle, key=lambda text: text[0]) == [f"{name} {n}" for name in "abc" for n in range(50)]


@pytest.mark.parametrize(("action", "status"), [("close()", 0), ("publish('t', 'b')", 3)])
def test_a_signal_handler_that_interrupts_a_publish_does_not_wait_for_it(serve, tmp_path, action, status):
    daemon = serve()
    assert produce(daemon, SIGNALLED_PRODUCER, tmp_path, action) == status
    assert payloads(daemon.connect().subscribe().drain()) == ["a"]


def test_sending_goes_on_after_the_process_ran_out_of_descriptors(serve, tmp_path):
    daemon = serve()
    assert produce(daemon, STARVED_PRODUCER, tmp_path) == 0
