"""An endpoint says where the daemon is, and as whom to log in."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self
from urllib.parse import urlsplit

from ppmq.client.errors import Unavailable
from ppmq.protocol.errors import Code, Refused, quoted
from ppmq.protocol.limits import SOCKET_PATH_BYTES

if TYPE_CHECKING:
    import ssl

StrPath = str | os.PathLike[str]

_PASSWORD_BYTES = 4096
_NO_USER = "an address takes no user; set PPMQ_USER and PPMQ_PASSWORD_FILE"


@dataclass(frozen=True)
class Endpoint:
    """A client's `endpoint` can be passed on as an address, also to another process.

    `find_endpoint` makes one. Only `address` is public.
    """

    address: str  # This is a path, tcp://HOST:PORT or tls://HOST:PORT.
    user: str | None = None
    password: str | None = field(default=None, repr=False)
    ca: str | None = None
    cert: str | None = None
    nodes: tuple[str, ...] = ()  # If `address` lists several addresses, these are they.

    def each(self) -> list[Self]:
        """Return an endpoint for each address. The methods below work only on such single endpoints."""
        return [replace(self, address=address, nodes=()) for address in self.nodes] or [self]

    def host_and_port(self) -> tuple[str, int] | None:
        """Return the host and the port, or None for a Unix socket."""
        if "://" not in self.address:
            return None
        if "@" in self.address:
            raise Refused(Code.INVALID, _NO_USER)  # The address is not quoted, as it may hold a password.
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
        """Read the TLS files anew for each connection, so that renewed certificates need no restart."""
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
    """Return whether it uses TLS. Only then is `ssl` imported, which takes longer than a publish."""
    return endpoint.address.lower().startswith("tls://")


def find_endpoint(
    address: StrPath | Endpoint | None = None,
    *,
    config: StrPath | None = None,
    user: str | None = None,
    password: str | None = None,
    ca: StrPath | None = None,
    cert: StrPath | None = None,
) -> Endpoint:
    """Take what is not given from the PPMQ_ variables. The address falls back to the config file's."""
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
    """Return the file's first line, without its line end."""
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
    """Split a list of addresses at its commas. A path object or an existing file's path is never split."""
    if not isinstance(given, str) or "," not in given or os.path.lexists(given):
        return [os.fspath(given)]
    addresses = [address.strip() for address in given.split(",")]
    if "@" in given and "://" in given:
        raise Refused(Code.INVALID, _NO_USER)
    if not all(addresses):
        raise Refused(Code.INVALID, f"the list {quoted(given)} has an empty address")
    return addresses


def _configured_address(config: StrPath | None) -> str:
    # This import is late because most clients never need the config reader.
    from ppmq.config.locations import socket_address

    return socket_address(Path(config) if config else None)


def _socket_path(path: str) -> str:
    """Make the path absolute if that fits, so that a reconnect works after a change of directory."""
    for spelling in (str(Path(path).absolute()), path):
        if len(os.fsencode(spelling)) <= SOCKET_PATH_BYTES and "\0" not in spelling:
            return spelling
    raise Refused(
        Code.INVALID, f"{quoted(path)} is no socket's path, which has at most {SOCKET_PATH_BYTES} bytes"
    )


def _file(given: StrPath | None, variable: str) -> str | None:
    path = given or os.environ.get(variable)
    return os.path.abspath(path) if path else None
