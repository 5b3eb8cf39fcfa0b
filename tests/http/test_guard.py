import asyncio
from base64 import b64encode
from contextlib import closing

import pytest
from msgspec.structs import replace

from ppmq.config.errors import ConfigError
from ppmq.config.listeners import HttpSettings
from ppmq.config.settings import Settings
from ppmq.config.users import Rights, UserSettings
from ppmq.daemon.auth.authenticator import Authenticator
from ppmq.daemon.listening_clock import ListeningClock
from ppmq.daemon.net.connection_limits import ConnectionLimits
from ppmq.daemon.net.listeners import open_listener
from tests.network_rig import PASSWORD, hashed
from tests.rig import unused_port

aiohttp = pytest.importorskip("aiohttp")
web = pytest.importorskip("aiohttp.web")

ANN = UserSettings(name="änn", password_hash=hashed("pä:ss"), monitor=True)
BOB = UserSettings(name="bob", password_hash=hashed())


def basic(credentials):
    return {"Authorization": f"basic {b64encode(credentials.encode()).decode()}"}


def run_against_page(script, **config):
    """Run the script against a page that needs Monitor, and shows the user's name."""
    from ppmq.http.connection import HttpConnection
    from ppmq.http.guard import Guard

    listener = HttpSettings(f"127.0.0.1:{unused_port()}")
    settings = Settings("", "", http=(listener,), users=(ANN, BOB), **config)

    async def run(authenticator):
        async def page(request):
            return web.Response(text=(await Guard(listener, authenticator).monitor(request)).user)

        async def get(headers):
            async with aiohttp.request("GET", f"http://{listener.listen}/", headers=headers) as response:
                assert ("WWW-Authenticate" in response.headers) == (response.status == 401)
                return await response.text() if response.ok else response.status

        pages = web.Server(page)
        server = await open_listener(
            "Http",
            listener,
            authenticator,
            ConnectionLimits(settings.limits, ListeningClock()),
            lambda: HttpConnection(pages()),
        )
        with closing(server):
            await script(get, authenticator, settings)

    with closing(Authenticator(settings)) as authenticator:
        asyncio.run(run(authenticator))


def test_basic_credentials_give_a_users_rights():
    async def script(get, *_):
        assert await get(basic("änn:pä:ss")) == "änn"
        assert await get(basic(f"bob:{PASSWORD}")) == 403
        for headers in ({}, basic("änn:no"), basic("änn"), basic(":"), {"Authorization": "Bearer é"}):
            assert await get(headers) == 401

    run_against_page(script)


def test_anonymous_serves_for_no_credentials_but_not_for_wrong_ones_or_a_rebound_name():
    async def script(get, *_):
        assert await get({}) == "$anonymous"
        assert await get(basic("änn:no")) == await get({"Host": "evil.test"}) == 401
        assert await get({"Host": "mq.example", **basic("änn:pä:ss")}) == "änn"

    run_against_page(script, anonymous=Rights(monitor=True))


def test_a_gate_takes_new_users_whole_or_not_at_all():
    async def script(get, authenticator, settings):
        changed = (replace(ANN, password_hash=hashed("new")),)
        with pytest.raises(ConfigError, match="no such user"):
            authenticator.prepare(
                replace(settings, users=(*changed, UserSettings(name="x", unix_user="no such")))
            )
        assert await get(basic("änn:pä:ss")) == "änn"
        authenticator.apply(authenticator.prepare(replace(settings, users=changed)))
        assert [await get(basic(text)) for text in ("änn:pä:ss", "änn:new")] == [401, "änn"]

    run_against_page(script)
