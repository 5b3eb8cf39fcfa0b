"""Runs connections and the engine in this process, so that a test decides what arrives in which turn."""

import asyncio
import socket
from contextlib import closing

from msgspec import json

from ppmq.daemon.auth.authenticator import Authenticator
from ppmq.daemon.engine_loop import EngineLoop
from ppmq.daemon.native.connection import NativeConnection
from ppmq.daemon.net.base_connection import Connections
from ppmq.daemon.net.buffer_budget import BufferBudget
from ppmq.storage.memory import MemoryStore
from tests.engine.harness import Host, one_queue

PUBLISH = b'{"id":1,"topic":"t","messages":[{"Payload":"a"}]}\n'


def test_a_frame_that_follows_its_confirm_shares_the_sync_of_a_turn_that_has_begun():
    async def run(authenticator, early, late):
        loop, failures = asyncio.get_running_loop(), []
        with closing(EngineLoop(MemoryStore(), settings, Host(), failures.append)) as engine_loop:
            shared = Connections(engine_loop, BufferBudget(settings.limits), authenticator)
            transports = [
                (await loop.connect_accepted_socket(lambda: NativeConnection(shared), pair[1]))[0]
                for pair in (early, late)
            ]

            async def offsets(pair):
                pair[0].setblocking(False)
                return json.decode(await asyncio.wait_for(loop.sock_recv(pair[0], 999), 30))["offsets"]

            late[0].send(PUBLISH)
            assert await offsets(late) == [1]
            commits = engine_loop.engine.writes.commits
            # The turn is due before the loop looks at the sockets again.
            transports[0].get_protocol().data_received(PUBLISH)
            late[0].send(PUBLISH)
            assert (await offsets(early), await offsets(late)) == ([2], [3])
            assert (engine_loop.engine.writes.commits, failures) == (commits + 1, [])
        for transport in transports:
            transport.close()

    settings, early, late = one_queue(), socket.socketpair(), socket.socketpair()
    with closing(Authenticator(settings)) as authenticator, early[0], late[0]:
        asyncio.run(run(authenticator, early, late))
