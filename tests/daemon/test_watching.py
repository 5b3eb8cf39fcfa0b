import signal

from tests.network_rig import code, dial, logged_in, memory_bytes, port_of, user
from tests.rig import Peer, eventually, payloads, unused_port

BATCH = ["x" * 50_000] * 10


def test_watchers_that_do_not_read_cost_no_memory_and_then_catch_up_or_are_told(serve):
    daemon = serve(Topics=[{"Name": "kept", "History": {"Size": 10_000}}, {"Name": "bare"}])
    publisher, kept, bare = daemon.connect(), daemon.connect(), daemon.connect()
    for _ in range(40):
        publisher.publish(*BATCH, topic="bare")
    kept.ok(command="WATCH", topic="kept")
    bare.ok(command="WATCH", topic="bare")
    before = memory_bytes(daemon)
    for topic in ["kept"] * 20 + ["bare"] * 120:  # This publishes 70 MB.
        assert publisher.publish(*BATCH, topic=topic)["ok"]
    assert memory_bytes(daemon) - before < 30 << 20
    seen = []
    while len(seen) < 200:
        seen += [message["Offset"] for message in kept.take()]
    assert seen == list(range(1, 201))
    while "error" not in (frame := bare.next_frame()):
        pass
    assert (frame["topic"], frame["error"]["code"]) == ("bare", "position_lost")
    publisher.publish("live", topic="bare")
    assert payloads(bare.take()) == ["live"]


def test_what_a_watcher_saw_is_there_after_a_kill(serve):
    daemon = serve({"History": {"Size": 1000}})
    watcher, publisher = daemon.connect(), daemon.connect()
    epoch = watcher.ok(command="WATCH", topic="t")["epoch"]
    for n in range(200):
        publisher.send(topic="t", messages=[{"Payload": str(n), "RouteKey": str(n), "Retain": True}])
    seen = payloads(watcher.take())
    daemon.restart(signal.SIGKILL)
    history = daemon.connect().ok(command="HISTORY", topic="t", since={"offset": 0, "epoch": epoch})
    assert payloads(history["messages"])[: len(seen)] == seen
    assert daemon.ask(command="STATS")["topics"]["t"]["retained"] == history["offset"]


def test_a_watcher_that_dies_with_unread_frames_leaves(serve):
    daemon = serve()
    guest = daemon.connect()
    guest.ok(command="WATCH", topic="t")
    daemon.connect().publish(*BATCH * 4)
    guest.close()
    eventually(lambda: daemon.ask(command="PRESENCE", topic="t")["clients"] == [])


def test_a_network_watcher_is_named_by_its_login_and_bound_by_its_rights(serve):
    users = [user("ann", Publish=["t/#"], Subscribe=["t/#"], Deny=["t/secret"])]
    daemon = serve(Tcp={"Listen": f"127.0.0.1:{unused_port()}"}, Users=users)
    ann = Peer(dial(port_of(daemon)))
    assert code(ann.ask(command="WATCH", topic="#")) == "denied"
    logged_in(ann, "ann").ok(command="WATCH", topic="#")
    daemon.connect().publish({"Payload": "hidden", "RouteKey": "secret"})
    ann.ok(topic="t", messages=[{"Payload": "hello"}], identify=True, info={"user": "root"})
    [message], [who] = ann.take(), daemon.ask(command="PRESENCE", topic="t")["clients"]
    assert message["Publisher"] == {"client": who["client"], "user": "ann", "info": {"user": "root"}}
    ann.close()
