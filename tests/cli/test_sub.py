import json
import os
import signal
import subprocess

import pytest

from tests.forked import forked_daemons  # noqa: F401
from tests.rig import PATIENCE_S, PPMQ, eventually

SUB = ("sub", "t", "--as", "s")
BINARY = {"Payload": "/wA=", "Encoding": "base64"}


@pytest.mark.parametrize("count", [0, 3, 70])
def test_a_count_leaves_the_rest_unharmed(serve, count):
    daemon = serve({"MaxAttempts": 1})
    daemon.connect().publish(*map(str, range(200)))
    assert daemon.run(*SUB, "--count", str(count)).stdout.split() == [b"%d" % n for n in range(count)]
    counts = daemon.restart().counts()
    assert (counts["acked"], counts["ready"]) == (count, 200 - count)


def test_payloads_are_printed_exactly_or_as_json(serve):
    daemon = serve()
    daemon.connect().publish("a\nż", BINARY, {**BINARY, "Key": "k"})
    assert daemon.run(*SUB, "--count", "2", "-0").stdout == "a\nż\0".encode() + b"\xff\0\0"
    shown = json.loads(daemon.run(*SUB, "--count", "1", "--json").stdout)
    assert {"key": "k", "offset": 3, "payload": "/wA=", "encoding": "base64"}.items() <= shown.items()


def test_a_terminal_gets_escapes_as_text(serve):
    daemon = serve()
    daemon.connect().publish("\x1b[2J\tż")
    screen, terminal = os.openpty()
    with open(screen, "rb", 0) as shown, open(terminal, "wb") as stdout:
        subprocess.run([*PPMQ, *SUB, "--count", "1"], env=daemon.env, stdout=stdout, check=True)
        assert shown.readline() == "\\x1b[2J\tż\r\n".encode()


def test_what_could_not_be_written_stays_queued(serve):
    daemon = serve({"MaxAttempts": 1})
    daemon.connect().publish("a", "b")
    unread, pipe = os.pipe()
    os.close(unread)
    with open("/dev/full", "wb") as full, open(pipe, "wb") as broken:
        for stdout, status in ((full, 1), (broken, -signal.SIGPIPE)):
            done = subprocess.run([*PPMQ, *SUB], env=daemon.env, stdout=stdout, stderr=subprocess.PIPE)
            assert (done.returncode, b"Traceback" in done.stderr) == (status, False)
            assert daemon.counts()["ready"] == 2


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, -signal.SIGINT)])
def test_it_follows_through_a_restart_until_it_is_told_to_stop(serve, ending, status):
    daemon = serve()
    # A shell's background job would ignore the signal.
    command = ["env", "--default-signal=INT", *PPMQ, *SUB]
    with subprocess.Popen(command, env=daemon.env, stdout=subprocess.PIPE) as sub:
        try:
            eventually(lambda: daemon.counts()["consumers"] == 1)
            daemon.restart().connect().publish("later")
            assert sub.stdout.readline() == b"later\n"
            eventually(lambda: daemon.counts()["acked"] == 1)
            sub.send_signal(ending)
            assert sub.wait(PATIENCE_S) == status
        finally:
            sub.kill()
