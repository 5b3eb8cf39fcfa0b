"""Tests frames on a real socket: bad ones, those that wait for room, and clients that stall."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from tests.rig import eventually, payloads

QUEUE = {"topic": "t", "subscriber": "s"}


def frame(*texts, **fields):
    return json.dumps({"topic": "t", "messages": [{"Payload": text} for text in texts], **fields}).encode()


def test_frames_are_read_as_go_writes_them(serve):
    daemon = serve()
    daemon.connect().sock.sendall(
        b'{"Topic":"t","Messages":[{"payload":"a\xff","Expires":"0001-01-01T00:00:00Z","Other":1}],"Acks":null}'
        b'{\r\n\t"topic": "t",\n "messages": [ {"Payload": "b"} ]\n}'
    )
    eventually(lambda: daemon.counts()["ready"] == 2)
    assert payloads(daemon.connect().subscribe().take()) == ["a\ufffd", "b"]


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (frame("lost")[:-1] + b",]}\n", "invalid"),
        (b"GET / HTTP/1.1\r\n", "invalid"),
        (frame("x" * 70_000), "too_large"),
        (frame("lost")[:-3], "invalid"),
    ],
    ids=["malformed", "not JSON", "oversized", "half sent"],
)
def test_a_broken_frame_ends_its_own_connection_and_stores_nothing(serve, data, code):
    daemon = serve(Limits={"FrameBytes": "64KiB", "PayloadBytes": "32KiB", "FrameTime": "200ms"})
    bystander, sender = daemon.connect(), daemon.connect()
    sender.sock.sendall(frame("before") + data)
    assert (sender.read()["error"]["code"], sender.read()) == (code, None)
    bystander.publish("after")
    assert payloads(bystander.subscribe().drain()) == ["before", "after"]


def test_a_refused_frame_without_an_id_is_logged_and_counted_and_the_connection_goes_on(serve):
    daemon = serve()
    peer = daemon.connect()
    peer.send(topic="typo", messages=[{"Payload": "a secret"}])
    assert peer.ok(command="STATS")["refused"] == {"unknown_topic": 1}
    assert "typo" in daemon.log()
    assert "a secret" not in daemon.log()


def test_pipelined_frames_are_answered_in_order_after_the_client_stops_writing(serve):
    peer = serve().connect()
    peer.sock.sendall(b"".join(frame("a", id=number) + b"\n" for number in range(700)))
    peer.sock.shutdown(socket.SHUT_WR)
    assert [(reply["id"], reply["offsets"]) for reply in iter(peer.read, None)] == [
        (number, [number + 1]) for number in range(700)
    ]


def take(worker, count):
    taken = []
    while len(taken) < count:
        taken += (batch := worker.take())
        worker.ack(batch)
    return payloads(taken)


def test_a_publisher_without_ids_waits_for_room_even_if_it_has_left(serve):
    daemon = serve(topic={"MaxQueued": 3})
    publisher, texts = daemon.connect(), list(map(str, range(20)))
    publisher.sock.sendall(b"".join(map(frame, texts)))
    publisher.close()
    eventually(lambda: "a publisher waits" in daemon.log())
    assert daemon.counts()["ready"] == 3
    assert take(daemon.connect().subscribe(), 20) == texts


def test_a_publisher_that_also_acks_is_never_paused(serve):
    daemon = serve(topic={"MaxQueued": 1})
    worker = daemon.connect().subscribe()
    worker.publish("first")
    worker.send(topic="t", messages=[{"Payload": "follow-up"}])
    assert take(worker, 2) == ["first", "follow-up"]


def test_sigterm_stores_a_frame_that_waits_for_room(serve):
    daemon = serve(topic={"MaxQueued": 1})
    daemon.connect().sock.sendall(frame("a") + frame("b"))
    eventually(lambda: "a publisher waits" in daemon.log())
    assert daemon.stop(signal.SIGTERM) == 0
    assert payloads(daemon.start().connect().subscribe().drain()) == ["a", "b"]


def test_a_subscriber_that_never_reads_stalls_nobody_and_is_sent_little(serve):
    daemon = serve(Subscribers=[{"Name": "s"}, {"Name": "deaf", "MaxInFlight": 10**6}])
    daemon.connect().subscribe(subscriber="deaf")
    worker = daemon.connect().subscribe()
    for _ in range(40):
        worker.publish(*["x" * 10_000] * 50)
        worker.ack(worker.take())
    assert daemon.counts(subscriber="deaf")["in_flight"] < 200


def test_a_publisher_that_never_reads_its_replies_is_paused(serve):
    daemon = serve()
    deaf = daemon.connect()
    deaf.sock.settimeout(1)
    with pytest.raises(TimeoutError):
        deaf.sock.sendall(b'{"id":"%b"}\n' % (b"x" * 1000) * 20_000)
    assert daemon.connect().publish("a")["ok"]


SMALL_BUDGET = {"FrameBytes": "1MiB", "PayloadBytes": "900KiB", "BufferedBytes": "2MiB"}


def test_large_frames_beyond_the_shared_budget_take_turns(serve):
    daemon = serve(Limits=SMALL_BUDGET)
    peers = [daemon.connect() for _ in range(12)]
    with ThreadPoolExecutor(len(peers)) as pool:
        replies = list(pool.map(lambda peer: peer.publish("x" * 900_000), peers))
    assert sorted(reply["offsets"][0] for reply in replies) == list(range(1, 13))


def test_half_sent_frames_that_hog_the_budget_are_closed_for_one_that_waits(serve):
    daemon = serve(Limits=SMALL_BUDGET)
    for hog in (daemon.connect(), daemon.connect()):
        hog.sock.settimeout(0.5)
        with suppress(TimeoutError):
            hog.sock.sendall(frame("x" * 800_000)[:-10])
    assert daemon.connect().publish("y" * 800_000)["offsets"] == [1]
    assert "BufferedBytes" in daemon.log()


def test_small_frames_and_deliveries_pass_while_slow_clients_hold_the_budget(serve):
    daemon = serve(Limits=SMALL_BUDGET, AutoCreate=True)
    daemon.connect().publish("x" * 900_000)
    reader, writer, other = daemon.connect().subscribe(), daemon.connect(), daemon.connect()
    writer.sock.sendall(frame("x" * 900_000)[:-10])
    other.subscribe("other", "s").publish("y" * 50_000, topic="other")
    assert len(other.take()) == len(reader.take()) == 1
    assert "BufferedBytes" not in daemon.log()


def test_a_connection_past_the_limit_is_told_so(serve):
    daemon = serve(Limits={"Connections": 2})
    seated = [daemon.connect()]
    eventually(lambda: seated[0].ask(command="STATS").get("connections") == 1)
    seated.append(daemon.connect())
    seated[1].ok()
    assert "Limits.Connections" in daemon.connect().read()["error"]["message"]


def test_the_last_acks_of_a_worker_that_leaves_at_once_count(serve):
    daemon = serve(topic={"MaxAttempts": 1}, subscriber={"BatchSize": 1})
    worker = daemon.connect().subscribe()
    worker.publish("a")
    worker.send(acks=[worker.take()[0]["Key"]], **QUEUE)
    worker.close()
    eventually(lambda: daemon.counts()["acked"] == 1)


def test_sigterm_stores_large_frames_that_wait_for_buffers(serve):
    daemon = serve(Limits={"BufferedBytes": "2MiB", "FrameBytes": "1MiB", "PayloadBytes": "512KiB"})
    senders = [daemon.connect() for _ in range(100)]
    assert all(sender.publish("first")["ok"] for sender in senders)
    daemon.process.send_signal(signal.SIGSTOP)
    for sender in senders:
        sender.sock.sendall(frame("x" * 100_000) + b"\n")
    daemon.process.send_signal(signal.SIGTERM)
    assert daemon.stop(signal.SIGCONT) == 0
    assert daemon.start().counts()["ready"] == 200


def test_a_frame_without_an_id_whose_check_for_room_takes_several_turns_is_stored_in_its_place(serve):
    names = [f"s{number}" for number in range(20)]
    topic = {"Name": "t", "Subscribers": names, "Dedupe": True, "MaxQueued": 400, "WhenFull": "reject"}
    publisher = serve(Topics=[topic], Subscribers=[{"Name": name} for name in names]).connect()
    messages = [{"Key": str(number)} for number in range(400)]
    for _ in range(2):
        publisher.send(topic="t", messages=messages)
    assert publisher.ask(topic="t", messages=messages[:1])["offsets"] == [801]
