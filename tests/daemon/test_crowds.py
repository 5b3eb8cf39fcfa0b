"""Many connections together get a bounded turn and a bounded share of the buffers."""

import asyncio
import select
import socket
from collections import Counter
from contextlib import ExitStack

import pytest
from msgspec import json, structs

from ppmq.config.listeners import MqttSettings
from ppmq.config.options import subscriber_options
from ppmq.config.settings import Binding
from ppmq.config.users import Rights
from ppmq.daemon.fair_share import HALF_BYTES, HALF_NS, FairShare
from ppmq.daemon.listening_clock import ListeningClock
from ppmq.daemon.mqtt.connection import MqttConnection
from ppmq.daemon.net.socket_layer import SocketLayer
from ppmq.engine.core import effort
from ppmq.engine.publish import capacity
from ppmq.protocol.limits import KIB, MIB, Limits
from tests.engine.harness import HandClock, one_queue
from tests.mqtt.device import connect_packet, publish_packet
from tests.rig import payloads

QUEUE = {"topic": "t", "subscriber": "s"}
SMALL_BUDGET = Limits(frame_bytes=2 * MIB, payload_bytes=MIB, buffered_bytes=4 * MIB)


def test_a_turn_takes_a_bounded_part_of_a_crowd_and_a_small_frame_does_not_queue_behind_it(in_process):
    rig = in_process(one_queue())
    crowd, bystander = [rig.connect() for _ in range(60)], rig.connect()
    for client in crowd:
        client.send(id=1, topic="t", messages=[{"Payload": "x" * 200_000}])
    assert bystander.publish("small")["offsets"][0] < 10
    offsets = [client.read()["offsets"][0] for client in crowd]
    assert offsets == sorted(offsets)
    assert max(rig.store.written_bytes) < 2 * (HALF_BYTES + 210_000)


class Job:
    def __init__(self, size_bytes):
        self.backlog_bytes = lambda: size_bytes


def test_slow_work_ends_a_turn_and_small_work_that_keeps_coming_starves_nobody():
    clock = HandClock()
    share, large = FairShare(ListeningClock(clock)), [Job(MIB) for _ in range(8)]

    def work(job):
        clock.tick(HALF_NS / 2e9)
        return 0

    waiting, order = dict.fromkeys(large), []
    for _ in range(4):
        served, waiting = share.serve(waiting | {Job(1): None for _ in range(5)}, work)
        assert len(served) == 4
        order += [job for job in served if job in large]
    assert order == large


def test_small_work_has_a_turn_of_its_own_between_frames_that_each_overrun_one():
    clock = HandClock()
    share, large, small = FairShare(ListeningClock(clock)), [Job(MIB) for _ in range(3)], Job(1)
    waiting, turns = dict.fromkeys([*large, small]), []
    while waiting:
        served, waiting = share.serve(waiting, lambda job: clock.tick(job in large) or 0)
        turns.append(list(served))
    assert turns == [large[:1], [small], large[1:2], large[2:]]


def test_one_connection_with_slow_frames_does_not_keep_the_turn(in_process, monkeypatch):
    rig = in_process(one_queue())
    hog, bystander, engine = rig.connect(), rig.connect(), rig.engine_loop.engine
    handle = engine.handle
    monkeypatch.setattr(engine, "handle", lambda *call: rig.clock.tick(HALF_NS / 4e9) or handle(*call))
    for _ in range(100):
        hog.send(topic="t", messages=[{"Payload": "x"}])
    assert bystander.publish("small")["offsets"][0] < 10
    assert rig.until(lambda: not hog.connection.backlog_bytes())


def test_a_pass_of_the_loop_decodes_a_bounded_part_of_the_networks_input_and_loses_none(in_process):
    rig, passes, received = in_process(one_queue()), [0], {}

    class Costly(asyncio.Protocol):
        def get_buffer(self, sizehint):
            return memoryview(bytearray(16 * KIB))

        def data_received(self, data):
            rig.clock.tick(HALF_NS / 2e9)
            passes[-1] += 1
            received[self] = received.get(self, b"") + data

        def eof_received(self):
            received[self] += b"end"
            return True

    with socket.create_server(("127.0.0.1", 0)) as listener:
        clients = [socket.create_connection(listener.getsockname()) for _ in range(20)]
        for _ in clients:
            rig.attach(listener.accept()[0], lambda: SocketLayer(Costly(), rig.shared.connection_limits))
    sent = bytes(range(250)) * 80
    for client in clients:
        with client:
            client.sendall(sent)
    rig.until(lambda: passes.append(0) or list(received.values()) == [sent + b"end"] * 20)
    assert max(passes) <= 6


def test_a_failure_on_postponed_input_ends_only_its_own_connection(in_process):
    rig, received, lost = in_process(one_queue()), [], []

    class Costly(asyncio.Protocol):
        def get_buffer(self, sizehint):
            return memoryview(bytearray(KIB))

        def data_received(self, data):
            rig.clock.tick(HALF_NS / 1e9)
            received.append(self)
            if len(received) == 5:
                raise MemoryError

        def connection_lost(self, exc):
            lost.append(self)

    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as held:
        clients = [held.enter_context(socket.create_connection(listener.getsockname())) for _ in range(10)]
        for _ in clients:
            rig.attach(listener.accept()[0], lambda: SocketLayer(Costly(), rig.shared.connection_limits))
        for client in clients:
            client.sendall(b"x")
        rig.settle()
        assert (len(received), lost) == (10, [received[4]])


def test_frames_are_not_decoded_faster_than_the_engine_finishes_them(in_process, monkeypatch):
    def handle(client, frame, frame_bytes):
        begun.append(frame_bytes)
        while frame.messages and not may_finish:
            yield
        return {}

    rig, begun, may_finish = in_process(one_queue()), [], False
    monkeypatch.setattr(rig.engine_loop.engine, "handle", handle)
    crowd = [rig.connect() for _ in range(30)]
    for client in crowd:
        client.send(id=1, topic="t", messages=[{"Payload": "x" * 200_000}])
    rig.settle()
    assert rig.connect().ok()
    assert sum(begun) < 1.5 * MIB
    may_finish = True
    assert all(client.read()["ok"] for client in crowd)


def all_pages(client, reply, command):
    offsets = []
    while True:
        offsets += [message["Offset"] for message in reply["messages"]]
        if reply.get("more"):
            reply = client.ok(**command, since={"offset": reply["last"]})
        elif "next" in reply:
            reply = client.ok(**command, after=reply["next"])
        else:
            return offsets


@pytest.mark.parametrize("name", ["HISTORY", "READ", "PEEK"])
def test_readers_beyond_the_budget_get_short_pages_and_miss_nothing(in_process, name):
    rig = in_process(one_queue({"History": {"Size": 1000}}, limits=SMALL_BUDGET))
    rig.connect().publish(*["x" * 1000] * 700)
    readers, command = [rig.connect() for _ in range(30)], {"command": name, "limit": 1000, **QUEUE}
    for reader in readers:
        reader.send(id=1, **command)
    assert all_pages(readers[-1], readers[-1].read(), command) == list(range(1, 701))
    assert rig.budget.total_bytes() < MIB
    assert all(reader.read()["messages"] for reader in readers[:-1])


def watch_with_info(rig):
    for _ in range(100):
        rig.connect().ok(command="WATCH", topic="t", info="x" * 4000)


def bind_many(rig):
    admin = rig.connect()
    for number in range(800):
        admin.send(command="DECLARE", subscriber=f"{number:0200}")
        admin.send(command="BIND", topic="t", subscriber=f"{number:0200}")
    admin.ok()


def publish_large(rig):
    rig.connect().publish("x" * 900_000)


@pytest.mark.parametrize(
    ("prepare", "command"),
    [
        (publish_large, {"command": "HISTORY"}),
        (publish_large, {"command": "PEEK", "subscriber": "s"}),
        (watch_with_info, {"command": "PRESENCE"}),
        (bind_many, {"command": "STATS"}),
    ],
    ids=lambda value: value["command"] if isinstance(value, dict) else "",
)
def test_large_replies_that_cannot_be_shortened_take_turns(in_process, prepare, command):
    rig = in_process(one_queue({"History": {"Size": 10}}, limits=SMALL_BUDGET))
    prepare(rig)
    readers, most_bytes, replies = [rig.connect() for _ in range(12)], 0, []
    for reader in readers:
        reader.send(id=1, topic="t", **command)
    for _ in range(200):
        rig.settle(1)
        most_bytes = max(most_bytes, rig.budget.total_bytes())
    assert 0 < most_bytes < 1.5 * MIB
    assert rig.connect().publish("a small frame passes")["ok"]
    rig.until(
        lambda: replies.extend(filter(None, [reader.poll() for reader in readers])) or len(replies) == 12
    )
    assert min(len(json.encode(reply)) for reply in replies) > 300_000
    assert rig.budget.total_bytes() == 0


def test_a_command_that_waits_for_room_holds_none(in_process):
    rig = in_process(one_queue({"History": {"Size": 10}}, limits=SMALL_BUDGET))
    for _ in range(5):
        rig.connect().publish(*["x"] * 1000)
    publish_large(rig)
    reader = rig.connect()
    reader.send(id=1, command="PEEK", limit=1, **QUEUE)  # This reserves room.
    reader.send(id=2, command="PURGE", **QUEUE)  # This keeps it for several turns.
    reader.send(id=3, command="HISTORY", topic="t", reverse=True)
    assert [reader.read()["id"] for _ in range(3)] == [1, 2, 3]
    assert rig.budget.total_bytes() == 0


def test_a_client_whose_whole_frame_waits_for_a_turn_does_not_count_as_stalled(in_process):
    rig = in_process(one_queue())
    client = rig.connect()
    client.connection.data_received(b'{"id":1,')
    rig.settle()
    assert client.connection.progress() is not None
    client.connection.data_received(b'"command":"STATS"}\n')
    assert client.connection.progress() is None
    assert client.read()["ok"]


def subscribed(rig, count):
    workers = [rig.connect() for _ in range(count)]
    for worker in workers:
        worker.ok(command="SUBSCRIBE", **QUEUE)
    return workers


def test_busy_workers_are_sent_ahead_within_a_bound_and_are_never_closed(in_process):
    rig = in_process(one_queue(subscriber={"BatchSize": 1, "MaxInFlight": 2}, limits=SMALL_BUDGET))
    publisher, workers, jobs = rig.connect(), [], []
    for _ in range(16):
        publisher.publish("x" * 900_000)
    for _ in range(8):
        workers += subscribed(rig, 1)
        jobs += workers[-1].take()
    for _ in range(100):
        rig.budget.tick()
        rig.settle(2)
    assert 0 < rig.budget.total_bytes() < MIB
    for worker, job in zip(workers, list(jobs), strict=True):
        worker.send(acks=[job["Offset"]], **QUEUE)

    def work():
        for worker in workers:
            if delivery := worker.poll():
                jobs.extend(delivery["messages"])
                worker.send(acks=[jobs[-1]["Offset"]], **QUEUE)
        return len(jobs) == 16

    rig.until(work)
    assert sorted(job["Offset"] for job in jobs) == list(range(1, 17))


def test_a_subscriber_that_has_nothing_to_do_and_does_not_read_makes_way(in_process):
    rig = in_process(one_queue(subscriber={"BatchSize": 1}, limits=SMALL_BUDGET))
    subscribed(rig, 2)
    for _ in range(3):
        publish_large(rig)
    (worker,) = subscribed(rig, 1)
    rig.settle()
    assert (list(worker.pushed), worker.poll()) == ([], None)
    for _ in range(6):
        rig.budget.tick()
    assert worker.take()


def routed_queues(in_process, room):
    """Start a topic with queues s0 to s99, each of which has a route and takes this many messages."""
    names = [f"s{number}" for number in range(100)]
    settings = one_queue({"MaxQueued": room}, mqtt=(MqttSettings(":1883"),), anonymous=Rights(publish=("#",)))
    bindings = tuple(Binding(name, f"to/{name}") for name in names)
    return in_process(
        structs.replace(
            settings,
            subscribers=tuple(subscriber_options(name, {}) for name in names),
            topics=(structs.replace(settings.topics[0], subscribers=bindings),),
        )
    )


def publish_by_mqtt(rig, names):
    """Send a numbered message to each of these queues, all at once, and wait until they are handled."""
    connection = MqttConnection(rig.shared, rig.engine_loop.settings.mqtt[0])
    packets = [publish_packet(f"t/to/{name}", str(number), qos=0) for number, name in enumerate(names)]
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as device,
    ):
        rig.attach(server.accept()[0], lambda: SocketLayer(connection, rig.shared.connection_limits))
        device.sendall(connect_packet("d"))
        rig.settle()
        device.recv(1000)
        device.sendall(b"".join(packets) + b"\xc0\0")
        rig.until(lambda: select.select([device], [], [], 0)[0])


def test_an_mqtt_publish_that_fits_is_not_refused_for_its_clients_earlier_ones(in_process):
    rig = routed_queues(in_process, 2000)
    rig.connect().ok(topic="t", messages=[{"RouteKey": "to/s99"}] * 1990)
    publish_by_mqtt(rig, ["s0"] * 600 + ["s99"] * 10)
    rig.connect().ok(command="PEEK", topic="t", subscriber="s0")
    queues = rig.connect().ok(command="STATS")["topics"]["t"]["subscribers"]
    assert (queues["s0"]["ready"], queues["s99"]["ready"]) == (600, 2000)


@pytest.mark.parametrize("room", [1000, 100])
def test_mqtt_publishes_to_many_queues_near_their_limit_take_several_turns(in_process, monkeypatch, room):
    rig = routed_queues(in_process, room)
    checked, growth = Counter(), capacity._growth

    def counted(queue, messages):
        checked[rig.engine_loop.busy_since_ns] += len(messages)
        rig.clock.tick(1e-9)  # So each turn begins at another time.
        return growth(queue, messages)

    monkeypatch.setattr(capacity, "_growth", counted)
    rig.connect().ok(topic="t", messages=[{"RouteKey": f"to/s{n}"} for n in range(99)] * (room // 100))
    checked.clear()
    publish_by_mqtt(rig, ["s99"] * 2000)
    page = rig.connect().ok(command="PEEK", topic="t", subscriber="s99", limit=1000)
    assert payloads(page["messages"]) == list(map(str, range(room)))
    assert max(checked.values()) < 3 * effort.TURN
