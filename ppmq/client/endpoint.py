"""Where the daemon is, and as whom to log in."""

import os
import socket
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self
from urllib.parse import urlsplit

from ppmq.client.errors import Unavailable
from ppmq.protocol.errors import Code, Refused, quoted

if TYPE_CHECKING:
    import ssl

StrPath = str | os.PathLike[str]

_SOCKET_PATH_BYTES = 107
_PASSWORD_BYTES = 4096
_NO_USER = "an address takes no user; set PPMQ_USER and PPMQ_PASSWORD_FILE"


@dataclass(frozen=True)
class Endpoint:
    """What a client's `endpoint` is, to pass on as an address, also to another process.

    `find_endpoint` makes one. Only `address` is public.
    """

    address: str  # a path, tcp://HOST:PORT or tls://HOST:PORT
    user: str | None = None
    password: str | None = field(default=None, repr=False)
    ca: str | None = None
    cert: str | None = None
    nodes: tuple[str, ...] = ()  # the addresses, if `address` lists several

    def each(self) -> list[Self]:
        """One for each address. The methods below are for those."""
        return [replace(self, address=address, nodes=()) for address in self.nodes] or [self]

    def host_and_port(self) -> tuple[str, int] | None:
        """None for a Unix socket."""
        if "://" not in self.address:
            return None
        if "@" in self.address:
            raise Refused(Code.INVALID, _NO_USER)  # and is not quoted, as it may have a password
        try:
            url = urlsplit(self.address)
            if url.scheme in ("tcp", "tls") and url.hostname and url.port and url.path in ("", "/"):
                url.hostname.encode("idna")
                return url.hostname, url.port
        except ValueError:
            pass
        raise Refused(
            Code.INVALID,
            f"{quoted(self.address)} is not an address; write a path, tcp://HOST:PORT or tls://HOST:PORT",
        )

    def tls_context(self) -> "ssl.SSLContext | None":
        """The files are read for each connection, so renewed certificates need no restart."""
        if not has_tls(self):
            return None
        import ssl

        reading = f"the CA {self.ca!r}"
        try:
            context = ssl.create_default_context(cafile=self.ca)
            if self.cert:
                reading = f"a certificate and its unencrypted key from {self.cert!r}"
                context.load_cert_chain(self.cert, password="")
        except OSError as error:
            raise Unavailable(f"cannot load {reading}: {error.strerror}") from None
        return context


def has_tls(endpoint: Endpoint) -> bool:
    """Only then is `ssl` imported, which takes longer than a publish."""
    return endpoint.address.lower().startswith("tls://")


def keep_alive(connection: socket.socket) -> None:
    """Notice within half a minute that the other host is gone, which is well within the life of a receipt."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, 10),
        (socket.TCP_KEEPINTVL, 5),
        (socket.TCP_USER_TIMEOUT, 25_000),
    ):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


def find_endpoint(
    address: StrPath | Endpoint | None = None,
    *,
    config: StrPath | None = None,
    user: str | None = None,
    password: str | None = None,
    ca: StrPath | None = None,
    cert: StrPath | None = None,
) -> Endpoint:
    """Take what is not given from the PPMQ_ variables, and the address at last from the config file."""
    if isinstance(address, Endpoint):
        return address
    given = address or os.environ.get("PPMQ_SOCKET")
    listed = _split(given) if given else [_configured_address(config)]
    found = tuple(each if "://" in each else _socket_path(each) for each in listed)
    user = user or os.environ.get("PPMQ_USER") or None
    if password is not None and not user:
        raise Refused(Code.INVALID, "a password needs a user; give one, or set PPMQ_USER")
    if user and password is None:
        if not (password_file := os.environ.get("PPMQ_PASSWORD_FILE")):
            raise Refused(
                Code.INVALID, f"user {quoted(user)} needs a password; give one, or set PPMQ_PASSWORD_FILE"
            )
        password = read_password(password_file)
    ca, cert = _file(ca, "PPMQ_CA"), _file(cert, "PPMQ_CERT")
    endpoint = Endpoint(",".join(found), user, password, ca, cert, found if len(found) > 1 else ())
    for each in endpoint.each():
        each.host_and_port()
    return endpoint


def read_password(path: StrPath) -> str:
    """The file's first line, without its line end."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            password = file.readline(_PASSWORD_BYTES).removesuffix("\n")
    except OSError as error:
        problem = error.strerror
    except UnicodeError:
        problem = "it is not UTF-8"
    else:
        if password:
            return password
        problem = "its first line is empty"
    raise Refused(Code.INVALID, f"cannot read a password from {os.fspath(path)!r}: {problem}")


def _split(given: StrPath) -> list[str]:
    """Commas part the addresses of a list, but not a path object, nor the path of a file that is there."""
    if not isinstance(given, str) or "," not in given or os.path.lexists(given):
        return [os.fspath(given)]
    addresses = [address.strip() for address in given.split(",")]
    if "@" in given and "://" in given:
        raise Refused(Code.INVALID, _NO_USER)
    if not all(addresses):
        raise Refused(Code.INVALID, f"the list {quoted(given)} has an empty address")
    return addresses


def _configured_address(config: StrPath | None) -> str:
    from ppmq.config.locations import socket_address  # loads the YAML reader, which most clients never need

    return socket_address(Path(config) if config else None)


def _socket_path(path: str) -> str:
    """Absolute where that fits, so that a reconnect works after a change of directory."""
    for spelling in (str(Path(path).absolute()), path):
        if len(os.fsencode(spelling)) <= _SOCKET_PATH_BYTES and "\0" not in spelling:
            return spelling
    raise Refused(
        Code.INVALID, f"{quoted(path)} is no socket's path, which has at most {_SOCKET_PATH_BYTES} bytes"
    )


def _file(given: StrPath | None, variable: str) -> str | None:
    path = given or os.environ.get(variable)
    return os.path.abspath(path) if path else None
