"""Identifies a native client: by its uid on the Unix socket, else by its certificate, AUTH or Anonymous."""

import asyncio
from collections.abc import Callable

from ppmq.daemon.auth.authenticator import Authenticator
from ppmq.daemon.listening_clock import client_timeout
from ppmq.daemon.logs import log
from ppmq.daemon.net.connection_info import ConnectionInfo, UnixCredentials
from ppmq.daemon.net.connection_limits import ConnectionLimits
from ppmq.engine.core.access import ANONYMOUS, Access
from ppmq.engine.core.client import Client
from ppmq.protocol.errors import Code, Refused
from ppmq.protocol.framer import BadFrame
from ppmq.protocol.frames import Frame

_FAILED_LOGINS = 3
_REMOVED = "the config no longer lets this user in"


class Login:
    def __init__(
        self,
        client: Client,
        authenticator: Authenticator,
        connection_limits: ConnectionLimits,
        wake: Callable[[], None],
    ) -> None:
        self.logged_in = False
        self._client, self._authenticator, self._connection_limits, self._wake = (
            client,
            authenticator,
            connection_limits,
            wake,
        )
        self._left = False
        self._credentials: UnixCredentials | None = None
        self._by_certificate = False
        self._checking: asyncio.Task[Access | Refused] | None = None
        self._failures = 0
        self._refusal = Refused(Code.DENIED, "log in first, with AUTH")

    def identify(self, info: ConnectionInfo, fail: Callable[[BadFrame], None]) -> None:
        """Accept a new client at once if it needs no login. `fail` ends the connection with an error."""
        self._fail, self._slot, self._credentials = fail, info.slot, info.credentials
        self._client.node = info.node
        through = f" on {info.node}" if info.node else ""
        if local := info.credentials:
            self._client.peer = f"pid {local.pid} (uid {local.uid}){through}"
            if not self._accept(self._authenticator.of_uid(local.uid, local.account)):
                fail(self._too_many_connections())
            return
        self._client.peer = self._slot.host + through
        self._slot.expire = lambda: fail(self._too_late())
        if info.common_names is not None:
            self._accept_certificate(info.common_names)
        elif self._authenticator.anonymous and not self._accept(self._authenticator.anonymous):
            self._refusal = self._too_many_connections()

    def is_checking(self) -> bool:
        """Return whether a password is being checked. The connection is woken when that ends."""
        return self._checking is not None and not self._checking.done()

    def begin(self, frame: Frame, frame_bytes: int) -> bool:
        """Return whether the frame is an AUTH, whose outcome `finish` gives.

        One that is not allowed raises Refused.
        """
        if not frame.command or frame.command.upper() != "AUTH":
            if not self.logged_in:
                raise self._refusal.with_traceback(None)
            return False
        if frame.messages or frame.acks:
            raise Refused(Code.INVALID, "AUTH takes a frame of its own, without messages or acks")
        if frame_bytes > (limit_bytes := self._connection_limits.limits.frame_bytes_before_auth):
            cause = f"an AUTH may have {limit_bytes} bytes (Limits.FrameBytesBeforeAuth)"
            raise Refused(Code.TOO_LARGE, cause)
        if self._by_certificate and not self.logged_in:
            raise self._refusal.with_traceback(None)
        if self._credentials or self._by_certificate:
            return True  # The kernel or a certificate has said who it is, and no password changes that.
        if not frame.user or not frame.password:
            raise Refused(Code.INVALID, f"{'password' if frame.user else 'user'} is missing")
        client = self._client
        if frame.user != client.access.user and (
            client.subscriptions or client.producer_groups or client.watches or client.system_topics
        ):
            raise Refused(
                Code.CONFLICT, "a connection that subscribes, watches or has joined cannot change its user"
            )
        self._checking = asyncio.create_task(self._check(frame.user, frame.password))
        self._checking.add_done_callback(lambda _: self._wake())
        return True

    def finish(self) -> None:
        """Apply the outcome of an AUTH.

        If that raises Refused, the client is who it was. A fatal BadFrame ends the connection.
        """
        checked, self._checking = self._checking, None
        if checked is None:
            return
        if checked.cancelled():
            raise BadFrame(Code.UNAVAILABLE, "the connection ended before its login was checked", fatal=True)
        outcome = checked.result()
        if isinstance(outcome, Refused):
            self._failures += 1
            raise BadFrame(outcome.code, outcome.message, fatal=self._failures >= _FAILED_LOGINS)
        if (access := self._authenticator.rights_now(outcome)) is None:
            raise _removed()
        if not self._accept(access):
            raise self._too_many_connections()

    def review_rights(self) -> Client | None:
        client, authenticator = self._client, self._authenticator
        if local := self._credentials:
            access: Access | None = authenticator.of_uid(local.uid, local.account)
        else:
            access = authenticator.rights_now(client.access)
        if access == client.access:
            return None
        client.access = access or Access(client.access.user)
        if access is None:
            self.logged_in, self._refusal = False, Refused(Code.DENIED, _REMOVED)
            del authenticator.authenticated[self]
            # The connection fails only after this turn's replies have left.
            asyncio.get_running_loop().call_soon(self._fail, _removed())
        return client

    def leave(self) -> None:
        """Give up the slot, since the socket is closed. Frames that have arrived may still be handled."""
        self._slot.leave()
        self._authenticator.authenticated.pop(self, None)
        if self._checking:
            self._checking.cancel()
        self._left = True

    async def _check(self, user: str, password: str) -> Access | Refused:
        try:
            async with client_timeout(self._slot.clock, self._connection_limits.limits.frame_time_ns / 1e9):
                return await self._authenticator.log_in(user, password, self._slot.host)
        except TimeoutError:
            return self._too_late()
        except Refused as refusal:
            return refusal

    def _accept_certificate(self, common_names: tuple[str, ...]) -> None:
        self._by_certificate = True
        try:
            if not self._accept(self._authenticator.of_certificate(common_names)):
                self._refusal = self._too_many_connections()
        except Refused as refusal:
            log.warning("refused a login from %s: %s", self._slot.host, refusal.message)
            self._refusal = BadFrame(refusal.code, refusal.message, fatal=True)

    def _accept(self, access: Access) -> bool:
        if not (self._left or self._slot.take(anonymous=access.user == ANONYMOUS)):
            return False
        self._client.access, self.logged_in = access, True
        if not self._left:
            self._authenticator.authenticated[self] = None
        return True

    def _too_many_connections(self) -> BadFrame:
        cause = (
            f"{self._connection_limits.limits.connections} connections are open already (Limits.Connections)"
        )
        return BadFrame(Code.TOO_LARGE, cause, fatal=True)

    def _too_late(self) -> BadFrame:
        limit = f"within {self._connection_limits.limits.frame_time_ns / 1e9:g}s (Limits.FrameTime)"
        if self._checking:
            return BadFrame(
                Code.UNAVAILABLE, f"the login could not be checked {limit}; try again", fatal=True
            )
        return BadFrame(Code.DENIED, f"there was no login {limit}", fatal=True)


def _removed() -> BadFrame:
    return BadFrame(Code.DENIED, _REMOVED, fatal=True)
