"""The transport as kombu's own producers and consumers use it."""

import ctypes
import os
import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from uuid import uuid4

import pytest
from amqp.exceptions import NotFound
from kombu import Exchange, Queue, binding
from kombu.exceptions import OperationalError

import ppmq
from tests.rig import PATIENCE_S, eventually


@pytest.fixture
def name():
    return uuid4().hex


def send(connection, body, queue, **options):
    connection.Producer().publish(body, routing_key=queue.name, declare=[queue], **options)


def bodies(connection, queue):
    return [message.payload for message in iter(lambda: queue(connection).get(no_ack=True), None)]


def consume(connection, *queues, **options):
    """Return a consumer, and the list that its messages go into."""
    messages = []
    consumer = connection.Consumer(list(queues), on_message=messages.append, **options)
    consumer.consume()
    return consumer, messages


def drain(connection, count):
    for _ in range(count):
        connection.drain_events(timeout=PATIENCE_S)


def assert_quiet(connection):
    with pytest.raises(TimeoutError):
        connection.drain_events(timeout=0.05)


KEYS = ["", "a", "a.b", "a.b.c", "a.c", "b.c", "a/+.#", "*"]


@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize(
    ("kind", "pattern", "expected"),
    [
        ("direct", "a.b", ["a.b"]),
        ("direct", "*", ["*"]),
        ("direct", "", [""]),
        ("direct", "a/+.#", ["a/+.#"]),
        ("fanout", "ignored", KEYS),
        ("topic", "a.*", ["a.b", "a.c"]),
        ("topic", "*", ["a", "*"]),
        ("topic", "a.#", ["a", "a.b", "a.b.c", "a.c"]),
        ("topic", "a.#.c", ["a.b.c", "a.c"]),
        ("topic", "#.c", ["a.b.c", "a.c", "b.c"]),
    ],
)
def test_an_exchange_routes_by_bindings_that_another_connection_made(
    shared, name, private, kind, pattern, expected
):
    queue = Queue(name, Exchange(name, kind), pattern, auto_delete=private)
    consumer, producer = shared.connect(), shared.connect().Producer()
    _, messages = consume(consumer, queue, no_ack=True)
    for key in KEYS:
        producer.publish(key, serializer="json", exchange=name, routing_key=key)
    producer.publish("end", routing_key=name)
    while not messages or messages[-1].payload != "end":
        drain(consumer, 1)
    assert [message.payload for message in messages[:-1]] == expected
    assert [message.delivery_info["routing_key"] for message in messages[:-1]] == expected


@pytest.mark.parametrize("private", [False, True])
def test_each_bound_queue_gets_one_copy_until_it_is_unbound(shared, name, private):
    connection, exchange = shared.connect(), Exchange(name, "topic")
    twice = Queue(f"{name}-2", [binding(exchange, "a.*"), binding(exchange, "*.b")], auto_delete=private)
    once = Queue(f"{name}-1", exchange, "a.b")
    for queue in (once, twice):
        queue(connection).declare()
    publish = shared.connect().Producer(exchange=exchange, routing_key="a.b").publish
    publish(1)
    for pattern in ("a.*", "*.b"):
        twice(connection).unbind_from(exchange, pattern)
    publish(2)
    assert (bodies(connection, once), bodies(connection, twice)) == ([1, 2], [1])


def test_a_deleted_queue_is_gone_with_its_bindings(shared, name):
    connection, queue = shared.connect(), Queue(name, Exchange(name, "fanout"))
    send(connection, 1, queue)
    assert queue(connection).queue_declare(passive=True).message_count == 1
    assert queue(connection).delete() == 1
    with pytest.raises(NotFound):
        queue(connection).queue_declare(passive=True)
    Queue(name)(connection).declare()
    connection.Producer().publish(2, exchange=name)
    assert bodies(connection, queue) == []


def test_a_lasting_queue_is_declared_once_and_a_private_one_each_time(shared, name):
    producer = shared.connect().Producer()
    for queue, again in ((Queue(name), False), (Queue(f"{name}-private", auto_delete=True), True)):
        assert [producer.maybe_declare(queue) for _ in range(2)] == [True, again]


def test_a_producer_makes_its_queue_again_after_an_operator_deleted_it(shared, name):
    connection, queue = shared.connect(), Queue(name)
    send(connection, "old", queue)
    assert shared.daemon.ask(command="DELETE", topic=name)["ok"]
    send(connection, "low", queue)
    send(connection, "high", queue, priority=1)
    assert bodies(connection, queue) == ["high", "low"]


@pytest.mark.parametrize(("most", "expected"), [(None, [255, 9, 5, 1, 0]), (5, [5, 9, 255, 1, 0])])
def test_the_higher_priority_goes_first_up_to_the_queues_maximum(shared, name, most, expected):
    connection, queue = shared.connect(), Queue(name, max_priority=most)
    for priority in (0, 1, 5, 9, 255):
        send(connection, priority, queue, priority=priority)
    assert bodies(connection, queue) == expected


@pytest.mark.parametrize("compression", [None, "zlib", "bzip2"])
@pytest.mark.parametrize(
    ("serializer", "body"),
    [("json", {"é\n": "\u2028" * 200_000}), ("pickle", {1: bytes(range(256))}), ("raw", b"\n\xff\0")],
    ids=["json", "pickle", "raw"],
)
def test_bodies_and_headers_arrive_as_they_were_sent(shared, name, serializer, body, compression):
    connection, queue = shared.connect(), Queue(name)
    headers = {"when": datetime(2030, 1, 2, tzinfo=UTC), "price": Decimal("1.10"), "text": "a\nb"}
    send(connection, body, queue, serializer=serializer, compression=compression, headers=dict(headers))
    message = queue(connection).get(accept=[serializer if serializer != "raw" else "application/data"])
    assert message.payload == body
    assert headers.items() <= message.headers.items()


def test_a_message_that_is_too_large_is_refused_and_the_connection_goes_on(new_site):
    site, queue = new_site(Limits={"PayloadBytes": "10KiB", "FrameBytes": "20KiB"}), Queue("q")
    connection = site.connect()
    for size in (15_000, 2_000_000):
        with pytest.raises(ppmq.Refused, match="too_large"):
            send(connection, "x" * size, queue)
    send(connection, "fits", queue)
    assert bodies(connection, queue) == ["fits"]


def test_a_requeued_message_comes_again_and_a_rejected_one_is_dead(shared, name):
    connection, queue = shared.connect(), Queue(name)
    _, messages = consume(connection, queue)
    send(connection, 1, queue)
    drain(connection, 1)
    messages[0].requeue()
    drain(connection, 1)
    assert [message.delivery_info["redelivered"] for message in messages] == [False, True]
    messages[1].reject()
    eventually(lambda: shared.counts(name)["dead"] == 1)


def test_what_kombu_did_not_send_is_dead_and_holds_nothing_up(shared, name):
    connection, queue = shared.connect(), Queue(name)
    queue(connection).declare()
    shared.daemon.connect().publish("", "plain", "[]", '{"headers": 1}\nx', topic=name)
    send(connection, "good", queue)
    assert bodies(connection, queue) == ["good"]
    eventually(lambda: shared.counts(name)["dead"] == 4)


def test_the_prefetch_count_spans_queues_and_may_change(shared, name):
    connection, queues = shared.connect(), [Queue(f"{name}-{number}") for number in range(2)]
    for number in range(8):
        send(connection, number, queues[number % 2])
    consumer, messages = consume(connection, *queues, prefetch_count=2)
    drain(connection, 2)
    assert_quiet(connection)
    consumer.qos(prefetch_count=3)
    drain(connection, 1)
    consumer.qos(prefetch_count=2)
    messages[0].ack()
    assert_quiet(connection)
    messages[2].ack(multiple=True)
    drain(connection, 2)
    assert_quiet(connection)


def test_a_cancelled_consumer_keeps_what_it_was_given_until_its_channel_closes(shared, name):
    connection, queue = shared.connect(), Queue(name)
    for number in range(5):
        send(connection, number, queue)
    consumer, messages = consume(connection, queue)
    drain(connection, 2)
    consumer.cancel()
    eventually(lambda: (shared.counts(name)["in_flight"], shared.counts(name)["ready"]) == (2, 3))
    messages[0].ack()
    connection.close()
    assert (shared.counts(name)["consumers"], shared.counts(name)["failed"]) == (0, 0)
    assert sorted(bodies(shared.connect(), queue)) == [1, 2, 3, 4]


def test_an_expired_message_is_dropped(shared, name):
    connection, plain, brief = shared.connect(), Queue(name), Queue(f"{name}-brief", message_ttl=0.01)
    send(connection, "lapses", plain, expiration=0.01)
    send(connection, "stays", plain, expiration=60)
    send(connection, "lapses", brief, expiration=60)
    eventually(lambda: shared.counts(plain.name)["expired"] and shared.counts(brief.name)["expired"])
    assert bodies(connection, plain) == ["stays"]


@pytest.mark.parametrize(
    ("options", "due_s"),
    [
        ({"countdown": 3600}, 3595),
        ({"countdown": 3600, "expires": 60}, 55),
        ({"eta": timedelta(days=1)}, 10 * 3600 - 5),
        ({"countdown": 4}, None),
    ],
)
def test_a_task_waits_in_the_daemon_until_shortly_before_its_time(shared, name, options, due_s):
    began = time.time()
    if "eta" in options:  # Without a zone, it may be meant in one that is 14 hours ahead.
        options = {"eta": datetime.now(UTC).replace(tzinfo=None) + options["eta"]}
    result = shared.tasks["add"].apply_async((1, 2), queue=name, **options)
    [found] = shared.daemon.ask(command="WHY", topic=name, keys=[result.id])["subscribers"][name]["messages"]
    assert found["state"] == ("delayed" if due_s else "ready")
    if due_s:
        assert began - 0.01 <= datetime.fromisoformat(found["due"]).timestamp() - due_s <= time.time() + 0.01


def test_a_private_queue_goes_with_its_consumer(shared, name):
    connection = shared.connect()
    consumer, _ = consume(connection, Queue(name, Exchange(name, "fanout"), exclusive=True))
    assert name in shared.private_queues()
    consumer.cancel()
    eventually(lambda: name not in shared.private_queues())
    connection.Producer().publish("for nobody", exchange=name)
    assert "" not in shared.private_queues()


def test_any_name_gives_a_queue_of_its_own(shared):
    names = [
        "mail",
        "mail/high",
        "mail%2Fhigh",
        "c++",
        "#1",
        "$x",
        "{a}: é",
        "celery.results",
        "celery.exchanges",
    ]
    for each in names:
        send(shared.connect(), each, Queue(each, Exchange("names"), each), exchange="names")
    assert [bodies(shared.connect(), Queue(each)) for each in names] == [[each] for each in names]
    assert shared.counts("{a}: é")["enqueued"] == shared.counts("celery%2Eresults")["enqueued"] == 1


def test_a_prefix_keeps_applications_apart(shared, name):
    first, second = (shared.connect(transport_options={"global_keyprefix": f"{name}{n}."}) for n in (1, 2))
    queue = Queue("q", Exchange("x", "fanout"))
    queue(second).declare()
    first.Producer().publish(1, exchange="x", declare=[queue])
    assert (bodies(first, queue), bodies(second, queue)) == ([1], [])


@pytest.mark.parametrize("fork", [os.fork, ctypes.PyDLL(None).fork], ids=["by Python", "by C"])
def test_a_forked_child_has_its_own_connection_and_leaves_its_parents_alone(shared, name, fork):
    connection, queue = shared.connect(), Queue(name)
    _, messages = consume(connection, queue)
    send(connection, "before", queue)
    drain(connection, 1)
    if not (child := fork()):
        try:
            send(connection, "from the child", queue)
            connection.close()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    drain(connection, 1)
    assert [message.payload for message in messages] == ["before", "from the child"]
    assert shared.counts(name)["in_flight"] == 2


def test_a_publish_survives_a_kill_and_a_consumer_learns_of_it(site):
    producer, consumer, queue = site.connect(), site.connect(), Queue("q")
    _, messages = consume(consumer, queue)
    send(producer, 1, queue)
    drain(consumer, 1)
    site.daemon.restart()
    with pytest.raises(consumer.connection_errors):
        messages[0].ack()
    for _ in range(2):
        with pytest.raises(consumer.connection_errors):
            drain(consumer, 1)
    send(producer, 2, queue)
    assert bodies(producer, queue) == [1, 2]


def test_a_connection_whose_consumers_have_ended_outlasts_a_restart(site):
    connection, queue = site.connect(), Queue("q")
    send(connection, 1, queue)
    stale = queue(connection).get()
    site.daemon.restart()
    _, messages = consume(connection, queue)
    drain(connection, 1)
    with pytest.raises(connection.connection_errors):
        stale.ack()
    messages[0].ack()
    eventually(lambda: site.counts("q")["acked"] == 1)


def test_a_property_that_amqp_lacks_is_carried_if_it_can_be(shared, name):
    connection, queue = shared.connect(), Queue(name)
    for stray in ("text", object()):
        send(connection, 1, queue, app_id="shop", stray=stray)
    got = [queue(connection).get().properties for _ in range(2)]
    assert [(each["app_id"], each.get("stray")) for each in got] == [("shop", "text"), ("shop", None)]


def test_a_daemon_that_is_down_is_named_in_kombus_error(site):
    connection = site.connect(transport_options={"timeout": 0.1})
    send(connection, 1, Queue("q"))
    site.daemon.stop()
    with pytest.raises(OperationalError, match=site.daemon.socket):
        send(connection, 2, Queue("q"), retry=True, retry_policy={"max_retries": 1, "interval_start": 0})


def test_what_ppmq_lacks_is_refused_or_reported(shared, name, caplog):
    connection = shared.connect()
    with pytest.raises(ppmq.Refused, match="'headers', which ppmq lacks"):
        Exchange(name, "headers")(connection).declare()
    Queue(name, max_length=5)(connection).declare()
    assert "ignores x-max-length" in caplog.text
