import runpy
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import ppmq
from tests.rig import eventually, payloads

EXAMPLE = Path(__file__).parents[2] / "examples/sqlite_transaction.py"
QUICK = {"Timeout": "100ms", "CheckDelays": ["100ms"] * 200}


def undecided(daemon):
    return daemon.ask(command="TRANSACTIONS")["transactions"]


def test_publishes_appear_when_the_block_ends_also_across_a_restart(serve, connect):
    daemon = serve()
    with connect(daemon.socket).transaction() as tx:
        tx.publish("t", "a")
        daemon.restart()
        tx.publish("t", "b")
        assert daemon.counts()["enqueued"] == 0
    assert payloads(daemon.connect().subscribe().drain()) == ["a", "b"]
    with pytest.raises(ppmq.Closed):
        tx.publish("t", "late")


def test_a_block_that_raises_publishes_nothing(serve, connect):
    daemon = serve()

    def fail():
        with connect(daemon.socket).transaction() as tx:
            tx.publish("t", "a")
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert (undecided(daemon), daemon.counts()["enqueued"]) == ([], 0)


def test_a_publish_that_timed_out_is_left_out_though_the_daemon_got_it(serve, connect):
    daemon = serve()
    with connect(daemon.socket, timeout=1).transaction() as tx:
        tx.publish("t", "a")
        daemon.process.send_signal(signal.SIGSTOP)
        with pytest.raises(ppmq.Unavailable):
            tx.publish("t", "b")
        daemon.process.send_signal(signal.SIGCONT)
    assert payloads(daemon.connect().subscribe().drain()) == ["a"]


def test_a_check_is_asked_again_until_it_knows(serve, connect):
    daemon, answers = serve(Transactions=QUICK), {"yes": [True, OSError, None], "no": [False]}

    def check(transaction):
        if (answer := answers[transaction].pop()) is OSError:
            raise answer
        return answer

    connect(daemon.socket).answer_checks(check, group="g")
    daemon.restart()
    for name in answers:
        daemon.ask(command="PREPARE", transaction=name, group="g", topic="t", messages=[{"Payload": name}])
    eventually(lambda: not undecided(daemon))
    assert payloads(daemon.connect().subscribe().drain()) == ["yes"]


def test_a_client_gives_no_verdict_on_its_own_running_block(serve, connect):
    daemon = serve(Transactions={"CheckDelays": ["50ms", "50ms"]})
    with connect(daemon.socket).transaction(check=lambda _: False, group="g", timeout=0.01) as tx:
        tx.publish("t", "slow")
        eventually(lambda: undecided(daemon)[0]["state"] == "parked")
    assert daemon.counts()["ready"] == 1


KILLED_PRODUCER = """if True:
    import os, runpy, signal, sys, ppmq
    example, database, method, moment = sys.argv[1:]
    real = getattr(ppmq.Transaction, method)

    def dying(*arguments):
        if moment == "after":
            real(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    setattr(ppmq.Transaction, method, dying)
    sys.argv = [example, database, "kettle"]
    runpy.run_path(example, run_name="__main__")
"""


@pytest.mark.parametrize(
    ("method", "moment", "orders"),
    [
        ("publish", "before", []),
        ("publish", "after", []),
        ("__exit__", "before", ["kettle"]),  # The database has committed, and ppmq has not.
        ("__exit__", "after", ["kettle"]),
    ],
)
def test_the_sqlite_example_agrees_with_the_queue_wherever_it_is_killed(
    serve, tmp_path, method, moment, orders
):
    daemon = serve(
        Subscribers=[{"Name": "s"}], Topics=[{"Name": "orders", "Subscribers": ["s"]}], Transactions=QUICK
    )
    database = tmp_path / "shop.db"
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_PRODUCER, EXAMPLE, database, method, moment], env=daemon.env
    )
    assert killed.returncode == -signal.SIGKILL
    daemon.restart()
    with ppmq.connect(daemon.socket) as mq:
        runpy.run_path(EXAMPLE)["Shop"](mq, database)
        eventually(lambda: not undecided(daemon))
    with closing(sqlite3.connect(database)) as db:
        assert [item for (item,) in db.execute("SELECT item FROM orders")] == orders
    assert payloads(daemon.connect().subscribe("orders").drain()) == orders


def test_a_check_that_gives_no_verdict_commits_nothing(serve, connect, caplog):
    daemon = serve(Transactions=QUICK)
    daemon.connect().ok(command="PREPARE", transaction="x", group="g", topic="t", messages=[{}])
    connect(daemon.socket).answer_checks(lambda _: (0,), group="g")
    eventually(lambda: "returned a tuple" in caplog.text)
    assert len(undecided(daemon)) == 1


def test_a_check_that_cannot_be_named_or_called_is_refused():
    async def check(transaction):
        return False

    with ppmq.connect("/absent") as mq:
        with pytest.raises(ppmq.Refused, match="pass group="):
            mq.answer_checks(lambda _: True)
        with pytest.raises(ppmq.Refused, match=r"use ppmq\.aio"):
            mq.answer_checks(check)
