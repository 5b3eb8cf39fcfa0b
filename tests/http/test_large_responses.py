"""Clients that do not read what is large hold a bounded part of the daemon's memory."""

import socket

import pytest

from ppmq.protocol.limits import MIB
from tests.network_rig import EVERYONE
from tests.rig import eventually, payloads


def test_large_responses_take_turns_and_small_ones_pass(site):
    daemon = site(Anonymous={"Admin": True})
    peer = daemon.connect()
    peer.publish("x" * 7 * MIB)
    readers = [daemon.dial() for _ in range(4)]
    for number, sock in enumerate(readers):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        sock.sendall(
            f"GET /queue/peek?topic=t&subscriber=s HTTP/1.1\r\nHost: {daemon.address}\r\n\r\n".encode()
        )
        if not number:
            eventually(lambda: peer.ok(command="STATS")["buffers"]["bytes"])
    assert daemon.get("/healthz") == 200
    assert 7 * MIB < peer.ok(command="STATS")["buffers"]["bytes"] < 8 * MIB
    readers[0].close()
    assert daemon.get("/queue/peek?topic=t&subscriber=s") == 200


@pytest.mark.parametrize("tls", [False, True], ids=["ws", "wss"])
def test_a_large_live_message_is_in_memory_once_for_all_its_watchers(site, tls):
    daemon = site(tls, Anonymous=EVERYONE)
    peer, watchers = daemon.connect(), [daemon.ws() for _ in range(40)]
    for watcher in watchers:
        watcher.ok(command="WATCH", topic="t")
    before_bytes, text = peer.ok(command="STATS")["memory_bytes"], "é" * 3 * MIB
    peer.sock.sendall(b'{"id":0,"topic":"t","messages":[{"Payload":"%b"}]}\n' % text.encode())
    assert peer.read()["ok"]
    assert peer.ok(command="STATS")["memory_bytes"] - before_bytes < 100 * MIB
    assert payloads(watchers[-1].take()) == [text]
