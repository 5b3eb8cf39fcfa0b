"""Counts large responses against Limits.BufferedBytes, from their making until their connection is gone."""

import asyncio

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from ppmq.daemon.logs import log
from ppmq.daemon.net.buffer_budget import BufferBudget
from ppmq.engine.commands.request import SMALL_REPLY_BYTES
from ppmq.http.connection import HttpConnection


def within_budget(budget: BufferBudget) -> Middleware:
    waiting = asyncio.Lock()

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        """A GET changes nothing, so a response without room is dropped, and made anew when there is some."""
        response = await handler(request)
        if request.method != "GET" or _size_bytes(response) <= SMALL_REPLY_BYTES:
            return response
        holder = _Holder(HttpConnection.of(request), budget)
        if waiting.locked() or not budget.has_spare_output(False):
            del response
            async with waiting:
                await holder.wait_for_room()
                response = await handler(request)
        if request.transport:
            budget.hold_output(holder, _size_bytes(response))
        return response

    return middleware


def _size_bytes(response: web.StreamResponse) -> int:
    return response.content_length or 0


class _Holder:
    def __init__(self, connection: HttpConnection, budget: BufferBudget) -> None:
        self._connection, self._budget = connection, budget
        self._room = asyncio.Event()
        connection.on_lost = lambda: budget.forget(self)

    async def wait_for_room(self) -> None:
        while not self._budget.may_use_spare_output(self, False):
            self._room.clear()
            await self._room.wait()

    # The budget calls these.

    def wake(self) -> None:
        self._room.set()

    def progress(self) -> int:
        return self._connection.get_write_buffer_size()

    def holds_messages(self) -> bool:
        return False

    def evict(self) -> None:
        log.warning("closing a GET that stalls while others wait for its share of BufferedBytes")
        self._connection.abort()
