"""The daemon keeps working under low limits on its descriptors and its memory."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import pytest

from ppmq.daemon.push import subscriber
from ppmq.protocol import framer
from ppmq.protocol.limits import MIB
from tests.engine.harness import one_queue
from tests.network_rig import EVERYONE, dial, logged_in, port_of, user
from tests.rig import PPMQ, Daemon, Peer, eventually, payloads, unused_port

CAP = f"--data={64 * MIB}"


@pytest.fixture
def limited():
    with ExitStack() as held:

        def start(limit, names=("s",), pushed=False, **config):
            daemon = held.enter_context(
                closing(Daemon(Topics=[{"Name": "t", "Subscribers": names}], **config))
            )
            daemon.settings["Subscribers"] = [
                {"Name": name, **({"Socket": str(daemon.folder / name)} if pushed else {})} for name in names
            ]
            return daemon.start(["prlimit", limit, f"--stack={8 * MIB}", *PPMQ])

        yield start


def test_connections_leave_the_store_its_descriptors(limited):
    daemon = limited("--nofile=256")
    publisher, idle = daemon.connect(), [daemon.connect() for _ in range(260)]
    assert "ulimit -n" in idle[-1].read()["error"]["message"]
    for _ in range(12):
        assert publisher.publish(*["x" * 10_000] * 100)["ok"]
    for peer in idle:
        peer.close()

    def is_served():
        with suppress(OSError):
            return daemon.ask()["ok"]

    eventually(is_served)


def test_those_who_never_log_in_do_not_take_the_last_descriptors_from_those_who_do(limited):
    daemon = limited(
        "--nofile=256", Tcp={"Listen": f"127.0.0.1:{unused_port()}"}, Users=[user("ann", **EVERYONE)]
    )
    with ExitStack() as held:
        for _ in range(260):
            held.enter_context(dial(port_of(daemon), source="127.0.0.2"))
        peer = held.enter_context(closing(Peer(dial(port_of(daemon)))))
        logged_in(peer, "ann")
        assert peer.publish("a")["ok"]
        assert daemon.connect().publish("b")["ok"]


def test_forty_sender_threads_fit_under_a_small_limit(limited):
    daemon = limited(CAP, [f"s{number}" for number in range(40)], pushed=True)
    listeners = [daemon.listen(entry["Socket"]) for entry in daemon.settings["Subscribers"]]
    assert daemon.connect().publish("a")["ok"]
    assert [payloads(listener.take()) for listener in listeners] == [["a"]] * 40


def test_sender_threads_do_not_keep_what_they_have_sent(limited):
    daemon = limited(CAP, [f"s{number}" for number in range(30)], pushed=True)
    listeners = [daemon.listen(entry["Socket"]) for entry in daemon.settings["Subscribers"]]
    publisher, payload = daemon.connect(), "x" * 2 * MIB
    assert publisher.publish(payload)["ok"]
    with ThreadPoolExecutor(len(listeners)) as pool:
        assert all(pool.map(lambda listener: payloads(listener.take()) == [payload], listeners))
    assert publisher.publish(payload)["ok"]
    assert "ERROR" not in daemon.log()


def test_a_sender_thread_that_cannot_start_troubles_only_its_subscriber(in_process, monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    rig = in_process(one_queue())
    monkeypatch.setattr(subscriber, "SenderThread", refuse)
    pushed = subscriber.PushSubscriber("s", "unused.sock", rig.engine_loop, rig.budget)
    pushed.dial()
    assert "can't start new thread" in pushed.error


def test_large_messages_reach_many_readers_under_a_small_limit(limited):
    names = [f"s{number}" for number in range(6)]
    daemon = limited(CAP, names)
    publisher, workers = daemon.connect(), [daemon.connect() for _ in names]
    assert all(publisher.publish("x" * 4 * MIB)["ok"] for _ in range(3))

    def work(worker, name):
        worker.subscribe(subscriber=name)
        for _ in range(3):
            worker.ack(worker.take())

    with ThreadPoolExecutor(len(names)) as pool:
        list(pool.map(work, workers, names))
    assert "ERROR" not in daemon.log()


def test_a_frame_that_cannot_fit_in_memory_is_refused_and_harms_nobody(limited):
    daemon = limited(CAP)
    sender = daemon.connect()
    with suppress(OSError):
        sender.send(id=7, topic="t", messages=[{"Payload": "x" * 7 * MIB}] * 2)
    reply = sender.read()
    assert (reply["id"], reply["error"]["code"]) == (7, "too_large")
    assert daemon.connect().publish("a")["offsets"] == [1]
    assert "ERROR" not in daemon.log()


def test_a_delivery_for_which_memory_never_suffices_stops_only_its_own_worker(in_process, monkeypatch):
    def send(frame):
        if b'"messages"' in frame:
            raise MemoryError

    rig = in_process(one_queue())
    worker, publisher = rig.connect(), rig.connect()
    worker.ok(command="SUBSCRIBE", topic="t", subscriber="s")
    real = type(worker.connection).send
    monkeypatch.setattr(type(worker.connection), "send", lambda self, frame: send(frame) or real(self, frame))
    publisher.publish("a")
    rig.until(lambda: rig.budget.is_tight() and rig.engine_loop.engine)
    assert publisher.publish("b")["offsets"] == [2]
    monkeypatch.undo()
    for _ in range(60):
        rig.budget.tick()
    assert payloads(worker.take()) == ["a", "b"]


def test_a_small_frame_whose_decoding_runs_out_of_memory_is_taken_afterwards(in_process, monkeypatch):
    def run_out_once(data):
        monkeypatch.undo()
        raise MemoryError

    rig = in_process(one_queue())
    publisher = rig.connect()
    for payload in "ab":
        publisher.publish(payload)
    monkeypatch.setattr(framer, "_decode_fast", run_out_once)
    assert publisher.publish("c")["offsets"] == [3]
    assert rig.budget.is_tight()
