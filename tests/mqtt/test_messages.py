"""Tests subscriptions, properties, retained values, and messages that pass between MQTT and frames."""

from tests.mqtt.device import PUBACK, publish_packet
from tests.network_rig import code, dial, port_of
from tests.rig import Peer, eventually, payloads, unused_port

PROPERTIES = {
    "PayloadFormatIndicator": 0,
    "ContentType": "image/png",
    "ResponseTopic": "replies/7",
    "CorrelationData": b"\xff\0",
    "UserProperty": [("site", "a"), ("unit", "C"), ("site", "b")],
}


def test_bytes_and_properties_cross_to_frames_and_back(broker):
    mq = broker()
    sub, worker = mq.connect(), mq.daemon.connect().subscribe()
    sub.subscribe("t/#")
    mq.connect().publish("t/hall/temp", b"\xff\0\n", **PROPERTIES)
    [message] = worker.take()
    assert (message["RouteKey"], message["Encoding"], message["Payload"]) == ("hall/temp", "base64", "/wAK")
    assert (message["Tags"]["unit"], message["Tags"]["$response-topic"]) == ("C", "replies/7")
    mq.daemon.connect().publish({key: message[key] for key in ("RouteKey", "Encoding", "Payload", "Tags")})
    for taken in (sub.take(), sub.take()):
        assert (taken.name, taken.payload, taken.properties) == ("t/hall/temp", b"\xff\0\n", PROPERTIES)
    worker.publish({"Payload": "later", "Delay": "200ms"}, {"Payload": "now", "Tags": {"a": "\0"}})
    assert sub.take().properties == {"UserProperty": [("a", "\ufffd")]}
    assert sub.take()[:2] == ("t", b"later")


def test_other_names_go_to_the_built_in_topic_or_to_a_pattern(broker):
    mq = broker(Patterns=[{"Name": "chat/+", "History": {"Size": 5}}])
    peer, device = mq.daemon.connect(), mq.connect()
    peer.ok(command="WATCH", topic="$mqtt")
    for name in ("plant/a", "t/", "/"):
        device.publish(name, "x")
        assert peer.take()[0]["RouteKey"] == name
    device.publish("chat/red/ann", "hi")
    assert peer.ok(command="HISTORY", topic="chat/red")["messages"][0]["RouteKey"] == "ann"
    device.subscribe("plant/+")
    peer.publish({"Payload": "back", "RouteKey": "plant/b"}, topic="$mqtt")
    assert device.take()[:2] == ("plant/b", b"back")


def test_overlapping_subscriptions_give_one_copy_with_their_options(broker):
    mq = broker()
    sub, pub = mq.connect(TopicAliasMaximum=1), mq.connect()
    sub.subscribe("a/#", 0 | 8, SubscriptionIdentifier=1)  # The 8 is Retain As Published.
    sub.subscribe("a/+", 1 | 4, SubscriptionIdentifier=2)  # The 4 is No Local.
    pub.publish("a/b", "1", retain=True, TopicAlias=9)
    pub.publish("", "2", TopicAlias=9)
    first, second = sub.take(), sub.take()
    assert (first[:4], second[:4]) == (("a/b", b"1", 1, 1), ("", b"2", 1, 0))
    assert sorted(first.properties["SubscriptionIdentifier"]) == [1, 2]
    assert first.properties["TopicAlias"] == second.properties["TopicAlias"] == 1
    sub.publish("a/c", "own")
    assert sub.take()[:3] == ("a/c", b"own", 0)
    assert (sub.unsubscribe("a/#"), sub.unsubscribe("a/#")) == (0, 0x11)
    sub.publish("a/c", "unheard")
    sub.ping()


def test_an_identifier_comes_once_for_each_subscription_that_has_it(broker):
    sub = broker().connect()
    for filter in ("a/#", "a/+"):
        sub.subscribe(filter, 0, SubscriptionIdentifier=7)
    sub.send(publish_packet("a/b", "x", 0))
    assert sub.take().properties["SubscriptionIdentifier"] == [7, 7]


def test_no_local_holds_back_a_clients_own_message_but_not_its_retained_value(broker):
    device = broker().connect()
    device.subscribe("a", 1 | 4)
    device.publish("a", "own", retain=True)
    device.ping()
    device.subscribe("a", 1 | 4)
    assert device.take()[:4] == ("a", b"own", 1, 1)


def test_a_shared_subscription_spreads_messages_over_those_who_are_connected(broker):
    mq = broker()
    members, pub = [mq.resume(name) for name in "abc"], mq.connect()
    pub.publish("jobs", "retained", retain=True)
    for member in members:
        member.subscribe("$share/crew/jobs")
    members.pop().leave()
    for number in range(6):
        pub.publish("jobs", str(number))
    assert sorted(members[0].drain(3) + members[1].drain(3)) == list("012345")


def test_retained_values_come_whole_through_a_small_queue_and_survive_a_kill(broker):
    mq = broker(Limits={"SessionMessages": 10})
    pub = mq.connect()
    pub.send(b"".join(publish_packet(f"r/{n:03}", str(n), n % 2, n + 1, retain=True) for n in range(600)))
    for _ in range(300):
        pub.expect(PUBACK)
    pub.publish("r/000", "", retain=True)
    mq.daemon.connect().publish({"Payload": "frame", "RouteKey": "x", "Retain": True})
    mq.daemon.restart()
    sub = mq.connect()
    sub.subscribe("+/+")
    assert sub.drain(600) == [*map(str, range(1, 600)), "frame"]
    sub.subscribe("+/+", 1 | 16)  # The 16 asks for retained messages only if the subscription is new.
    sub.subscribe("t/#", 1 | 32)  # The 32 asks for no retained messages.
    sub.ping()
    sub.subscribe("r/002", 2)
    assert sub.take()[:4] == ("r/002", b"2", 0, 1)
    assert mq.stats()["dropped"] == 0


def test_a_full_topic_refuses_what_does_not_fit_and_never_acknowledges_it(broker):
    mq = broker(topic={"MaxQueued": 2})
    pub = mq.connect()
    pub.send(b"".join(publish_packet("t", "x", id=id) for id in (1, 2, 3)))
    assert [pub.expect(PUBACK)[:3] for _ in range(3)] == [b"\0\1", b"\0\2", b"\0\3\x97"]
    old = mq.connect("old", version=4)
    old.send(publish_packet("t", "x", version=4))
    assert old.read() is None
    assert mq.daemon.counts()["enqueued"] == 2


def test_a_client_that_never_reads_stalls_nobody(broker):
    mq = broker()
    deaf, sub, pub = mq.connect("deaf"), mq.connect(), mq.connect()
    deaf.subscribe("a", 0)
    sub.subscribe("a", 0)
    for _ in range(100):
        pub.publish("a", "x" * 200_000, 0)
        assert len(sub.take().payload) == 200_000
    assert mq.stats()["clients"]["deaf"]["ready"] > 0
    assert len(deaf.drain(100)) == 100


def test_the_built_in_topic_may_have_subscribers_who_get_what_they_may_read(broker):
    rights = {"Publish": ["#"], "Subscribe": ["plant/#"], "Subscribers": ["s"]}
    topics, tcp = [{"Name": "$mqtt", "Subscribers": ["s"]}], {"Listen": f"127.0.0.1:{unused_port()}"}
    mq = broker(Topics=topics, Subscribers=[{"Name": "s"}], Anonymous=rights, Tcp=tcp)
    for name in ("office/a", "plant/a"):
        mq.connect().publish(name, name)
    stranger = Peer(dial(port_of(mq.daemon)))
    assert payloads(stranger.subscribe("$mqtt").drain()) == ["plant/a"]
    assert code(stranger.publish({"Payload": "x", "RouteKey": "$own"}, topic="$mqtt")) == "denied"
    stranger.close()
    assert payloads(mq.daemon.connect().subscribe("$mqtt").drain()) == ["office/a"]


def test_a_retained_value_expires_and_gives_way_to_a_topic_that_is_declared_later(broker):
    mq = broker()
    device = mq.connect()
    device.publish("new/brief", "x", retain=True, MessageExpiryInterval=1)
    device.publish("new/a", "old", retain=True)
    mq.daemon.connect().ok(command="DECLARE", topic="new")
    device.publish("new/a", "current", retain=True, MessageExpiryInterval=500)
    eventually(lambda: mq.daemon.ask(command="STATS")["topics"]["$mqtt"]["retained"] == 0)
    device.subscribe("new/#")
    value = device.take()
    assert (value.payload, 400 < value.properties["MessageExpiryInterval"] <= 500) == (b"current", True)
    device.ping()
