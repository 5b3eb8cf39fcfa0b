"""A frame's `acks`, and the commands of those who receive messages."""

from ppmq.engine.access import address
from ppmq.engine.client import Subscription
from ppmq.engine.commands.request import Reply, Request, Step
from ppmq.engine.flights import Flight
from ppmq.engine.queue import Queue
from ppmq.protocol.errors import Code, Refused, quoted
from ppmq.protocol.frames import Ack
from ppmq.protocol.limits import SECOND_NS

_REASON_CHARACTERS = 1000
_RESEND_NS = 30 * SECOND_NS


def ack(request: Request) -> Step:
    queue, acks = request.queue(), request.frame.acks or []

    def step() -> None:
        mine, rest = request.client.consumers.get(queue), acks
        if (mine or request.access.receives_all(queue.topic.name)) and not request.is_stale(queue):
            rest = queue.ack_whole(acks, mine)
        if rest:
            ack_parts(request, queue, rest)
        queue.log.keep_up()

    return step


def ack_parts(request: Request, queue: Queue, acks: list[Ack]) -> None:
    """Those that `Queue.ack_whole` has left."""
    mine = request.client.consumers.get(queue)
    for flight, offsets in _in_flight(request, queue, acks).items():
        if mine and flight.consumer is not mine:
            offsets.intersection_update(acks)  # by Offset alone: its Key may mean an older version
        if offsets:
            queue.ack(flight, offsets)


def resend_later(request: Request) -> None:
    """The frame's acks were refused with it, and its sender cannot be told: it would hold them for ever."""
    queue = request.queue()
    for flight in _in_flight(request, queue, request.frame.acks or []):
        queue.set_deadline(flight, flight.deadline_ns or queue.runtime.steady.now_ns() + _RESEND_NS)


def nack(request: Request) -> Step:
    queue, delay_ns = _queue_with_keys(request), request.duration_ns("delay")
    default_ns = request.duration_ns("default_delay")
    if delay_ns is None and not queue.topic.retry_delays_ns:
        delay_ns = default_ns
    reason = (request.frame.reason or "nack")[:_REASON_CHARACTERS]

    def step() -> Reply:
        found = _own_flights(request, queue)
        for flight, offsets in found.items():
            queue.fail(flight, offsets, reason, delay_ns, request.frame.dead)
        return {"count": sum(map(len, found.values()))}

    return step


def extend(request: Request) -> Step:
    queue = _queue_with_keys(request)
    timeout_ns = request.duration_ns("delay") or queue.topic.ack_retry_ns

    def step() -> Reply:
        found = _own_flights(request, queue)
        for flight, offsets in found.items():
            queue.extend(flight, offsets, queue.runtime.steady.now_ns() + timeout_ns if timeout_ns else 0)
        return {"count": sum(map(len, found.values())), "timeout": timeout_ns / SECOND_NS}

    return step


def subscribe(request: Request) -> Step:
    name, topic_name, catalog, client = (
        request.subscriber(),
        request.optional("topic"),
        request.catalog,
        request.client,
    )
    window = request.number("max_in_flight")
    subscription = Subscription(
        window and min(window, request.state.settings.limits.in_flight), request.frame.epochs
    )
    bound = False
    if topic_name:
        request.access.require(request.access.receives_some(topic_name), f"receive from {quoted(topic_name)}")
        topic = request.live_topic()
        bound = bool(topic and name in topic.queues and not topic.queues[name].orphaned)
    if not (bound if topic_name else name in catalog.subscribers):
        if not request.state.settings.auto_create:
            if topic_name and request.queue():
                raise Refused(
                    Code.UNKNOWN_SUBSCRIBER, f"subscriber {quoted(name)} has left the config of this topic"
                )
            raise _unknown(name)
        if topic_name and not request.access.admin:
            request.access.require(request.access.reads_some(topic_name), f"read {quoted(topic_name)}")
        request.new_name("subscriber")
        request.check_new_queue()

    def step() -> None:
        catalog.declare_subscriber(name, None)
        if topic_name and not bound:
            catalog.bind(catalog.make_by_use(topic_name, for_subscriber=True), name, "#")
        client.subscriptions[name, topic_name] = subscription
        client.consumes = True
        request.state.clients.subscribed[client] = None
        request.state.clients.match(client, catalog.queues_of(name))

    return step


def unsubscribe(request: Request) -> Step:
    name, topic_name, client = request.subscriber(), request.optional("topic"), request.client

    def step() -> None:
        queues, subscriptions = request.catalog.queues_of(name), client.subscriptions
        if topic_name and (whole := subscriptions.pop((name, None), None)):
            for queue in queues:
                subscriptions.setdefault((name, queue.topic.name), whole)
        for key in [key for key in subscriptions if key[0] == name and topic_name in (None, key[1])]:
            del subscriptions[key]
        request.state.clients.match(client, queues)

    return step


def connect(request: Request) -> Step:
    name = request.subscriber()
    if name not in request.catalog.subscribers:
        raise _unknown(name)

    def step() -> None:
        request.state.runtime.host.redial(name)
        for queue in request.catalog.queues_of(name):
            for consumer in queue.dispatcher.consumers:
                if consumer.client.pushed or consumer.client is request.client:
                    for flight in list(consumer.flights):
                        queue.hand_back(flight)
            queue.wake()

    return step


def _unknown(name: str) -> Refused:
    return Refused(Code.UNKNOWN_SUBSCRIBER, f"there is no subscriber {quoted(name)}")


def _queue_with_keys(request: Request) -> Queue:
    queue = request.queue()
    if request.frame.keys is None:
        raise Refused(Code.INVALID, "keys is missing")
    return queue


def _in_flight(request: Request, queue: Queue, keys: list[Ack]) -> dict[Flight, set[int]]:
    """Of those with these keys, the ones that the client may settle: what its user was sent, or may be."""
    found, access = {} if request.is_stale(queue) else queue.flights.find(keys), request.access
    if access.receives_all(queue.topic.name):
        return found

    def is_allowed(flight: Flight, offset: int) -> bool:
        if flight.consumer.client.access.user == access.user:
            return True
        return offset not in queue.flights.superseded and access.may_receive(
            address(queue.topic.name, queue.log.record(offset).label(offset).route_key)
        )

    allowed = {flight: {o for o in offsets if is_allowed(flight, o)} for flight, offsets in found.items()}
    return {flight: offsets for flight, offsets in allowed.items() if offsets}


def _own_flights(request: Request, queue: Queue) -> dict[Flight, set[int]]:
    """A worker that lost a message to a timeout has no say in the attempt of the next."""
    found = _in_flight(request, queue, request.frame.keys or [])
    mine = request.client.consumers.get(queue)
    return {flight: offsets for flight, offsets in found.items() if mine in (None, flight.consumer)}
