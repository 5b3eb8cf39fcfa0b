import asyncio
import inspect
import socket
import threading
from contextlib import suppress

import pytest

import ppmq
import ppmq.aio


class Awaited:
    """This wraps an object of ppmq.aio and waits for its calls, so that one test serves both clients."""

    def __init__(self, target, loop):
        self._target, self._loop = target, loop

    def __getattr__(self, name):
        found = getattr(self._target, name)
        if not callable(found):
            return found

        async def call(*arguments, **keywords):
            result = found(*arguments, **keywords)
            return await result if inspect.isawaitable(result) else result

        def wait(*arguments, **keywords):
            result = asyncio.run_coroutine_threadsafe(call(*arguments, **keywords), self._loop).result()
            is_async = isinstance(result, tuple(getattr(ppmq.aio, name) for name in ppmq.aio.__all__[:-1]))
            return Awaited(result, self._loop) if is_async else result

        return wait

    def __enter__(self):
        return self.__getattr__("__aenter__")()

    def __exit__(self, *failure):
        return self.__getattr__("__aexit__")(*failure)

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return self.__getattr__("__anext__")()
        except StopAsyncIteration:
            raise StopIteration from None


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request):
    """Provide `ppmq.connect`, and then `ppmq.aio.connect` wrapped to look the same."""
    clients, loop, faults = [], asyncio.new_event_loop(), []
    loop.set_exception_handler(lambda _, context: faults.append(context))
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    def make(address, **options):
        if request.param == "blocking":
            clients.append(ppmq.connect(address, **options))
        else:
            clients.append(Awaited(ppmq.aio.connect(address, **options), loop))
        return clients[-1]

    async def finish():
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

    yield make
    for client in clients:
        client.close()
    asyncio.run_coroutine_threadsafe(finish(), loop).result(10)
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()
    assert not faults


class Relay:
    """This is a loopback port in front of a real daemon, which can lose a reply as a network does."""

    def __init__(self, daemon, tls=None):
        self._daemon, self._tls = daemon, tls
        self._server = socket.create_server(("127.0.0.1", 0))
        self.port = self._server.getsockname()[1]
        self.address = f"tcp://127.0.0.1:{self.port}"
        self.replies_to_lose = 0
        self.requests = b""
        self._loop = asyncio.new_event_loop()
        self._stop = self._loop.create_future()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def close(self):
        self._loop.call_soon_threadsafe(self._stop.set_result, None)
        self._thread.join()

    def _run(self):
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._listen())

    async def _listen(self):
        server = await asyncio.start_server(self._join, sock=self._server, ssl=self._tls)
        await self._stop
        server.close()

    async def _join(self, from_client, to_client):
        with suppress(OSError, asyncio.CancelledError):
            from_daemon, to_daemon = await asyncio.open_unix_connection(self._daemon.socket)
            await asyncio.gather(self._copy(from_client, to_daemon), self._copy(from_daemon, to_client, True))

    async def _copy(self, reader, writer, is_reply=False):
        try:
            while data := await reader.read(1 << 16):
                if not is_reply:
                    self.requests += data
                elif self.replies_to_lose:
                    self.replies_to_lose -= 1
                    return
                writer.write(data)
        finally:
            writer.close()


@pytest.fixture
def relay():
    relays = []

    def start(daemon, tls=None):
        relays.append(Relay(daemon, tls))
        return relays[-1]

    yield start
    for started in relays:
        started.close()
