"""Makes our few calls to etcd's JSON gateway. After a failure, the next call goes to the next member."""

import asyncio
import ssl
from base64 import b64encode
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

import aiohttp
from msgspec import DecodeError, Struct, json

from ppmq.config import secrets
from ppmq.config.cluster import ClusterSettings, EtcdTlsSettings
from ppmq.config.errors import ConfigError
from ppmq.protocol.errors import Error, quoted

_T = TypeVar("_T")

_LONGEST_CALL_S = 5.0
_NO_SUCH_LEASE = "requested lease not found"
_NO_SPACE = "database space exceeded"


class EtcdFailed(Error):
    """A call to etcd failed. If it was a write, that may or may not have been made."""


class EtcdFull(EtcdFailed):
    """etcd is at its quota. It refuses new keys and leases, but still reads, renews and revokes."""


# The gateway leaves out zeros, and writes numbers as strings and bytes in base64.
class Entry(Struct, frozen=True):
    key: bytes
    create_revision: int
    value: bytes = b""
    lease: int = 0


class _Range(Struct):
    kvs: list[Entry] = []


class _Lease(Struct, rename="upper"):
    id: int
    ttl: int = 0


class _Renewal(Struct):
    result: _Lease


class _Token(Struct):
    token: str


class _Fault(Struct):
    message: str = ""


class _Reply(Struct):
    error: str | _Fault = ""  # In a stream, the error is an object.
    message: str = ""


class Etcd:
    def __init__(self, settings: ClusterSettings) -> None:
        """A bad setting raises ConfigError. All other methods must run on one loop, within `session`."""
        self._urls = settings.etcd_urls()
        self._at = 0
        self._tls = _tls_context(settings.etcd_tls) if settings.etcd_tls else True
        # This is short enough to try two silent members within one lease.
        self._call_s = min(settings.lease_s / 4, _LONGEST_CALL_S)
        self._user, self._token = settings.etcd_user, ""
        try:
            self._password = secrets.resolve(settings.etcd_password or "")
        except ValueError as error:
            raise ConfigError(f"Cluster.EtcdPassword: {error}") from None
        self.size = len(self._urls)

    @asynccontextmanager
    async def session(self) -> AsyncIterator[None]:
        connector = aiohttp.TCPConnector(ssl=self._tls, use_dns_cache=False)
        async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as self._http:
            yield

    async def grant(self, ttl_s: int) -> int:
        return (await self._call("lease/grant", {"TTL": ttl_s}, _Lease)).id

    async def renew(self, lease: int) -> bool:
        """Renew a lease.

        Return False if it has run out, which etcd reports as a success with no time left.
        """
        return (await self._call("lease/keepalive", {"ID": str(lease)}, _Renewal)).result.ttl > 0

    async def revoke(self, lease: int) -> None:
        try:
            await self._call("lease/revoke", {"ID": str(lease)}, _Reply)
        except EtcdFailed as failure:
            if _NO_SUCH_LEASE not in str(failure):
                raise

    async def entries(self, folder: str) -> list[Entry]:
        """Return the folder's entries, oldest first.

        They are current, since a member without a quorum does not answer.
        """
        found = await self._call("kv/range", _span(folder), _Range)
        return sorted(found.kvs, key=lambda entry: entry.create_revision)

    async def put(self, key: str, value: str) -> None:
        await self._call("kv/put", {"key": _encoded(key), "value": _encoded(value)}, _Reply)

    async def create(self, key: str, value: str, lease: int) -> None:
        """Create the key, unless it exists."""
        absent = {"key": _encoded(key), "target": "CREATE", "result": "EQUAL", "create_revision": "0"}
        put = {"key": _encoded(key), "value": _encoded(value), "lease": str(lease)}
        await self._call("kv/txn", {"compare": [absent], "success": [{"request_put": put}]}, _Reply)

    async def check_room(self, key: str) -> None:
        """Raise EtcdFull if a write would be refused. It is refused even on a condition that never holds."""
        never = {"key": _encoded(key), "target": "VERSION", "result": "LESS", "version": "0"}
        put = {"request_put": {"key": _encoded(key)}}
        await self._call("kv/txn", {"compare": [never], "success": [put]}, _Reply)

    async def watch(self, folder: str, changed: Callable[[], None]) -> None:
        """Report changes until the member fails or we turn to another. Some may be missed."""
        at, request = self._at, {"create_request": _span(folder)}
        try:
            async with asyncio.timeout(self._call_s):
                response = await self._post(self._urls[at], "watch", request)
            async with response:
                while response.ok and at == self._at:
                    try:
                        async with asyncio.timeout(self._call_s):
                            news = await response.content.readany()
                    except TimeoutError:
                        continue
                    if not news or b'"canceled"' in news:
                        # etcd cancels a watch, as for a missing login, without closing the stream.
                        return
                    changed()
        except (OSError, aiohttp.ClientError):
            return

    async def _call(self, path: str, request: object, kind: type[_T]) -> _T:
        url = self._urls[self._at]
        try:
            if self._user and not self._token:
                login = {"name": self._user, "password": self._password}
                self._token = (await self._ask(url, "auth/authenticate", login, _Token)).token
            return await self._ask(url, path, request, kind)
        except TimeoutError:
            cause = f"no answer within {self._call_s:g}s"
        except DecodeError:
            cause = "what answers is not etcd 3.4 or later"
        except (OSError, aiohttp.ClientError, EtcdFailed) as error:
            cause = " ".join(str(error).split()) or type(error).__name__
        if _NO_SPACE in cause:  # The alarm is the whole cluster's, so another member would say the same.
            raise EtcdFull("etcd is at its quota; compact and defragment it, then run `etcdctl alarm disarm`")
        self._at, self._token = (self._at + 1) % len(self._urls), ""
        raise EtcdFailed(f"etcd at {url} failed: {cause}")

    async def _ask(self, url: str, path: str, request: object, kind: type[_T]) -> _T:
        async with asyncio.timeout(self._call_s), await self._post(url, path, request) as response:
            body = await response.read()
        if not response.ok and response.content_type == "text/plain":
            # The request was refused before it reached the gateway.
            advice = "; it must be 3.4 or later, with enable-grpc-gateway" if response.status == 404 else ""
            raise EtcdFailed(quoted(body.decode(errors="replace").strip()) + advice)
        reply = json.decode(body, type=_Reply)
        if reply.error or not response.ok:
            said = reply.error.message if isinstance(reply.error, _Fault) else reply.error or reply.message
            raise EtcdFailed(quoted(said) if said else f"HTTP status {response.status}")
        return json.decode(body, type=kind, strict=False)

    async def _post(self, url: str, path: str, request: object) -> aiohttp.ClientResponse:
        headers = {"Authorization": self._token} if self._token else {}
        return await self._http.post(f"{url}/v3/{path}", json=request, headers=headers, allow_redirects=False)


def _span(folder: str) -> dict[str, str]:
    return {"key": _encoded(f"{folder}/"), "range_end": _encoded(f"{folder}0")}  # In ASCII, "0" follows "/".


def _encoded(text: str) -> str:
    return b64encode(text.encode()).decode()


def _tls_context(tls: EtcdTlsSettings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=tls.ca)
        if tls.cert:
            context.load_cert_chain(tls.cert, tls.key, password="")
    except OSError as error:
        files = ", ".join(filter(None, (tls.ca, tls.cert, tls.key)))
        raise ConfigError(f"Cluster.EtcdTls: cannot load {files}: {error.strerror}") from None
    return context
