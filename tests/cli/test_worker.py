"""These test `ppmq worker` and `ppmq sub --exec`. tests/client/worker has what all workers share."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.forked import forked_daemons  # noqa: F401
from tests.rig import PATIENCE_S, PPMQ, eventually
from tests.worker_harness import dead_letters, is_gone, until

SUB = ("sub", "t", "--as", "s")


def test_a_handler_reaches_the_daemon_that_the_command_line_names(serve, workers):
    daemon, other = serve(), serve()
    workers.write("""
        @ppmq.Worker("t", "s")
        def handle(job):
            if job.payload == "first":
                ppmq.connect().publish("t", "second")
    """)
    daemon.connect().publish("first")
    workers.start(other, "--socket", daemon.socket)
    until(daemon, acked=2)


@pytest.mark.parametrize(
    ("target", "status", "cause"),
    [
        ("tasks", 2, "is not MODULE:NAME"),
        ("nothing.here:handle", 2, "there is no module"),
        ("tasks.py:note", 2, "it has handle"),
        ("tasks:handle", 1, "unknown_subscriber"),
    ],
)
def test_a_worker_that_cannot_start_says_why(serve, workers, target, status, cause):
    workers.write('handle = ppmq.Worker("t", "nobody")(lambda job: None)')
    env = serve().env if status == 1 else {"PPMQ_SOCKET": str(workers.folder / "no.sock")}
    command = [sys.executable, "-P", "-m", "ppmq", "worker", target]
    done = subprocess.run(command, cwd=workers.folder, env=env, capture_output=True, text=True)
    assert done.returncode == status
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


def test_a_program_gets_the_exact_payload_and_its_own_arguments(serve):
    daemon = serve(topic={"MaxAttempts": 1})
    first = {"Payload": "/wA=", "Encoding": "base64", "Key": "$(false) \0", "Tags": {"a": "b"}}
    daemon.connect().publish(first, {"Payload": "ż\n", "Key": "k"}, "left")
    script = 'echo "$1 $PPMQ_OFFSET $PPMQ_KEY $PPMQ_TAGS"; cat'
    done = daemon.run(*SUB, "--count", "2", "--exec", "sh", "-c", script, "--count", "--help")
    assert (done.returncode, done.stderr) == (0, b"")
    assert done.stdout == (
        '--help 1 $(false) \ufffd {"a": "b"}\n'.encode() + b"\xff\0" + "--help 2 k {}\nż\n".encode()
    )
    assert {"acked": 2, "ready": 1}.items() <= daemon.counts().items()


def test_a_programs_ending_acks_retries_or_rejects(serve, workers):
    daemon = serve(topic={"MaxAttempts": 2, "RetryDelays": ["1ms"]})
    stuck = "sleep 1000 & echo [$!] >> notes; wait"
    unread = "exit 0\n" + "#" * 1_000_000
    daemon.connect().publish(unread, "test $PPMQ_ATTEMPT = 2", "exit 3", "exit 65", "kill -9 $$", stuck)
    options = ["--timeout", "1s", "--concurrency", "2", "--idle", "300ms"]
    assert workers.spawn(daemon, [*PPMQ, *SUB, *options, "--exec", "--", "sh"]).wait(PATIENCE_S) == 0
    assert daemon.counts()["acked"] == 2
    assert {letter["Offset"]: letter["Reason"] for letter in dead_letters(daemon)} == {
        3: "the command exited with status 3",
        4: "the command exited with status 65",
        5: "the command was killed by signal 9 (Killed)",
        6: "timed out after 1 s",
    }
    assert "message 4 of 't' is given up in attempt 1" in workers.log()
    eventually(lambda: all(is_gone(pid) for [pid] in workers.notes(2)))


def test_sigterm_lets_the_running_programs_finish(serve, workers):
    daemon = serve(topic={"MaxAttempts": 1})
    daemon.connect().publish(*"abc")
    script = "echo [] >> notes; until [ -e go ]; do sleep 0.01; done"
    sub = workers.spawn(daemon, [*PPMQ, *SUB, "--concurrency", "2", "--exec", "sh", "-c", script])
    workers.notes(2)
    sub.send_signal(signal.SIGTERM)
    eventually(lambda: "stopping" in workers.log())
    workers.open("go")
    assert sub.wait(PATIENCE_S) == 0
    assert {"acked": 2, "ready": 1}.items() <= daemon.counts().items()


def test_a_wrong_call_is_named_and_costs_no_attempt(serve):
    daemon = serve(topic={"MaxAttempts": 1})
    daemon.connect().publish("a")
    for words, cause in [
        (["--exec"], "requires an argument"),
        (["--exec", "--"], "requires an argument"),
        (["--exec", "wc -l"], "use --exec sh -c"),
        (["--json", "--exec", "cat"], "for printing"),
        (["--timeout", "0", "--exec", "cat"], "would stop every command"),
        (["--idle", "1s"], "--idle needs --exec"),
    ]:
        done = daemon.run(*SUB, *words)
        assert (done.returncode, cause in done.stderr.decode()) == (2, True), done.stderr
    assert daemon.counts()["ready"] == 1


def test_a_program_that_the_workers_own_sigterm_ends_loses_no_attempt(serve, workers):
    daemon = serve(topic={"MaxAttempts": 1})
    daemon.connect().publish("kill $$", "echo [$$] >> notes; exec sleep 1000")
    sub = workers.spawn(daemon, [*PPMQ, *SUB, "--exec", "sh"])
    [[program]] = workers.notes(1)
    sub.send_signal(signal.SIGTERM)
    os.kill(program, signal.SIGTERM)  # systemd signals each process of a service like this.
    assert sub.wait(PATIENCE_S) == 0
    assert {"dead": 1, "ready": 1}.items() <= daemon.counts().items()


def test_a_program_that_cannot_start_ends_the_worker_and_costs_no_attempt(serve, tmp_path):
    daemon = serve(topic={"MaxAttempts": 1})
    daemon.connect().publish("a", "b")
    (script := tmp_path / "script").touch(0o700)
    done = daemon.run(*SUB, "--idle", "1s", "--exec", script)
    assert (done.returncode, b"#!/bin/sh" in done.stderr) == (1, True)
    assert daemon.counts()["ready"] == 2


def test_dead_and_why_show_the_traceback_of_a_handler(serve, workers):
    daemon = serve(topic={"MaxAttempts": 1})
    workers.write("""
        @ppmq.Worker("t", "s")
        def handle(job):
            raise ValueError(job.payload)
    """)
    daemon.connect().publish("\x1b[2J")
    workers.start(daemon)
    until(daemon, dead=1)
    for words in (["dead", "t"], ["why", "t", "--offset", "1"]):
        shown = daemon.run(*words).stdout.decode()
        assert ("raise ValueError(job.payload)" in shown, "\x1b" in shown) == (True, False), shown
    assert json.loads(daemon.run("dead", "t", "--json").stdout)["detail"].startswith("Traceback")
