import asyncio
import json
import signal

import pytest

from tests.network_rig import EVERYONE, MIB, PASSWORD, all_at_once, code, logged_in, user
from tests.rig import eventually, payloads

aiohttp = pytest.importorskip("aiohttp")
events = pytest.importorskip("wsproto.events")

either = pytest.mark.parametrize("tls", [False, True], ids=["ws", "wss"])


@either
def test_another_library_gets_one_frame_in_each_text_message(site, authority, tls):
    url, text = f"{'wss' if tls else 'ws'}://{site(tls).address}/ws", "é\n\u2028😀" * 200_000

    async def talk():
        async with (
            aiohttp.ClientSession() as session,
            session.ws_connect(url, ssl=authority.context(), compress=15, max_msg_size=0) as ws,
        ):
            await ws.send_json({"id": 1, "command": "AUTH", "user": "ann", "password": PASSWORD})
            frame = {"id": 2, "topic": "t", "messages": [{"Payload": text}]}
            await ws.send_str(json.dumps(frame, indent=1, ensure_ascii=False))
            await ws.send_json({"id": 3, "command": "SUBSCRIBE", "subscriber": "s"})
            frames = [await ws.receive_json() for _ in range(4)]
        return frames, ws.close_code

    frames, close_code = asyncio.run(talk())
    assert [frame.get("id") for frame in frames] == [1, 2, 3, None]
    assert (payloads(frames[3]["messages"]), close_code) == ([text], 1000)


def test_users_and_anonymous_have_their_rights_and_basic_credentials_give_none(site):
    daemon = site(Anonymous={"Publish": "t/open"})
    peer = daemon.ws(Authorization="Basic YW5uOmNvcnJlY3QgaG9yc2U=")
    assert code(peer.publish("a")) == "denied"
    assert peer.publish({"Payload": "b", "RouteKey": "open"})["ok"]
    assert payloads(logged_in(peer, "ann").subscribe().drain()) == ["b"]


def test_a_large_message_before_the_login_is_refused_before_it_has_arrived(site):
    peer = site().ws()
    peer.sock.sendall(peer.encode(events.TextMessage(json.dumps({"id": 1, "x": "x" * MIB})))[:5000])
    assert "FrameBytesBeforeAuth" in peer.read()["error"]["message"]
    assert peer.read() is None


def test_a_frame_may_come_in_fragments_with_a_ping_between(site):
    peer = site(Anonymous={}).ws()
    peer.emit(events.TextMessage('{"id"', message_finished=False))
    peer.emit(events.Ping(b"there?"))
    peer.emit(events.TextMessage(":7}"))
    assert (peer.read(), peer.pong) == ({"id": 7, "ok": True}, b"there?")


@pytest.mark.parametrize("text", ['{"id":1,"topic":{}', "hello"])
def test_a_message_that_is_no_whole_frame_ends_the_connection(site, text):
    peer = site(Anonymous={}).ws()
    peer.emit(events.TextMessage(text))
    assert code(peer.read()) == "invalid"
    assert peer.read() is None


def test_a_breach_of_the_websocket_protocol_ends_the_connection(site):
    daemon = site(Anonymous={})
    peer = daemon.ws()
    peer.sock.sendall(b"\x81\x02{}")  # A client's frame must be masked, and this is not.
    assert (peer.read(), peer.closed_with) == (None, 1002)
    eventually(lambda: daemon.ask(command="STATS")["connections"] == 1)


def test_many_small_messages_before_a_close_are_all_stored(site):
    daemon = site()
    peer = daemon.ws()
    peer.send(command="AUTH", user="ann", password=PASSWORD)
    message = events.TextMessage('{"topic":"t","messages":[{"Payload":"a"}]}')
    peer.sock.sendall(b"".join(peer.encode(message) for _ in range(5000)))
    peer.emit(events.CloseConnection(1000))
    assert (peer.read(), peer.closed_with) == (None, 1000)
    assert daemon.counts()["enqueued"] == 5000


def test_a_client_that_answers_no_ping_loses_what_it_holds_to_one_that_does(site):
    daemon = site(Limits={"FrameTime": "500ms"}, Anonymous=EVERYONE)
    daemon.connect().publish("a")
    live = daemon.ws()
    dead = daemon.ws().subscribe()
    assert payloads(dead.take()) == ["a"]
    assert live.subscribe().take()[0]["Attempt"] == 2
    assert "answers no ping" in daemon.log()


@either
def test_a_subscriber_that_stops_reading_costs_little_and_later_gets_all(site, tls):
    daemon = site(tls, subscriber={"MaxInFlight": 10_000})
    slow, publisher = logged_in(daemon.ws(), "ann").subscribe(), daemon.connect()
    for _ in range(60):
        assert publisher.publish(*["x" * 100_000] * 10)["ok"]
    assert daemon.counts()["in_flight"] < 200
    taken = 0
    while taken < 600:
        taken += len(slow.take())


def test_large_messages_at_once_keep_to_the_budget_and_all_arrive(site):
    daemon = site(Limits={"FrameBytes": "3MiB", "BufferedBytes": "6MiB"}, Anonymous={})
    peers = [daemon.ws() for _ in range(40)]
    message = peers[0].encode(events.TextMessage(json.dumps({"id": 1, "padding": "x" * 2 * MIB})))
    replies, rise_bytes = all_at_once(daemon, peers, message)
    assert replies == [{"id": 1, "ok": True}] * 40
    assert rise_bytes < 30 * MIB


def test_websockets_count_against_the_limit_on_connections(site):
    daemon = site(Limits={"Connections": 2}, Users=[user("ann")])
    logins = [daemon.ws().ask(command="AUTH", user="ann", password=PASSWORD) for _ in range(3)]
    assert list(map(code, logins)) == ["ok", "ok", "too_large"]
    assert daemon.get("/healthz") == 200


def test_a_stop_closes_websockets_cleanly(site):
    daemon = site()
    peer, _ = logged_in(daemon.ws(), "ann"), daemon.dial()
    assert daemon.stop(signal.SIGTERM) == 0
    assert (peer.read(), peer.closed_with) == (None, 1000)
