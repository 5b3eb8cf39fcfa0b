"""kombu's transport, which connects to the daemon and joins Celery's event loop."""

from importlib.metadata import version
from typing import Any

from amqp.exceptions import ChannelError
from kombu.transport import base

from ppmq.celery import declarations
from ppmq.celery.channel import Channel
from ppmq.celery.link import TIMEOUT_SECONDS, Link
from ppmq.celery.stream import UNLIMITED, Stream
from ppmq.celery.topology import EXCHANGE_TYPES, Topology
from ppmq.celery.urls import endpoint_of, masked, split_password
from ppmq.client.errors import Closed, Unavailable
from ppmq.protocol.errors import Refused

_ETA_LEAD_SECONDS = 5.0

declarations.check_cache_first()


class Connection:
    """It has a socket for requests, which outlasts a restart of the daemon, and one for consuming."""

    def __init__(self, client: Any) -> None:
        self.client = client  # This is kombu's Connection.
        options, password = client.transport_options, client.password
        endpoint = endpoint_of(
            _urls(client), client.ssl, client.userid, password() if callable(password) else password
        )
        timeout = float(options.get("timeout", TIMEOUT_SECONDS))
        self.eta_lead_seconds = float(options.get("eta_lead", _ETA_LEAD_SECONDS))
        self.requests = Link(endpoint, timeout, client.connect_timeout)
        self.stream = Stream(endpoint, timeout, client.connect_timeout)
        self.topology = Topology(self.requests, options.get("global_keyprefix", ""))
        self.channels: set[Channel] = set()
        self.is_closed = False

    def update_prefetch(self) -> None:
        """The daemon has one window for a connection, so its channels add up theirs."""
        self.stream.set_prefetch(sum(channel.prefetch_count for channel in list(self.channels)) or UNLIMITED)

    def close(self) -> None:
        """Give back what is unsettled, and wait until the acks are on disk."""
        try:
            for channel in list(self.channels):
                channel.close()
            if self.stream.socket:
                self.stream.call({})
        finally:
            self.abort()

    def abort(self) -> None:
        self.is_closed = True
        self.stream.close()
        self.requests.close()


class Transport(base.Transport):
    driver_type = driver_name = "ppmq"
    can_parse_url = True
    implements = base.Transport.implements.extend(asynchronous=True, exchange_type=EXCHANGE_TYPES)
    connection_errors = recoverable_connection_errors = (Unavailable, Closed)
    channel_errors = (Refused, ChannelError)
    recoverable_channel_errors = ()

    def driver_version(self) -> str:
        return version("ppmq")

    def as_uri(self, uri: str, include_password: bool = False, mask: str = "**") -> str:
        url = _urls(self.client)[0]
        return url if include_password else masked(url, mask)

    def establish_connection(self) -> Connection:
        client, connection = self.client, Connection(self.client)
        # `celery inspect stats` and Flower show a connection's `hostname`, and hide only its `password`.
        client.hostname, password = split_password(client.hostname or "")
        client.password = client.password if password is None else password
        connection.requests.call_all([{}], timeout=client.connect_timeout)
        return connection

    def verify_connection(self, connection: Connection) -> bool:
        """A failed connection passes too, or kombu would silently replace it by one without consumers."""
        return not connection.is_closed

    def close_connection(self, connection: Connection) -> None:
        connection.close()

    def _collect(self, connection: Connection | None) -> None:
        """kombu calls this after an error, or in a forked child."""
        if connection:
            connection.abort()

    def create_channel(self, connection: Connection) -> Channel:
        channel = Channel(connection)
        connection.channels.add(channel)
        return channel

    def close_channel(self, channel: Channel) -> None:
        channel.close()

    def qos_semantics_matches_spec(self, connection: Connection) -> bool:
        """Celery takes a no to mean that the prefetch count spans all queues, and may be changed."""
        return False

    def drain_events(self, connection: Connection, timeout: float | None = None, **_: object) -> None:
        if not connection.stream.was_connected:
            connection.stream.call({})
        connection.stream.drain(timeout)

    def register_with_event_loop(self, connection: Connection, loop: Any) -> None:
        connection.stream.watch_in(loop)

    def unregister_from_event_loop(self, connection: Connection, loop: Any) -> None:
        connection.stream.unwatch()


def _urls(client: Any) -> list[str]:
    """Return the broker's URLs. When kombu fails over, it leaves only a host's name in `hostname`."""
    urls: list[str] = list(dict.fromkeys(client.alt)) or [client.hostname or ""]
    return urls if "://" in urls[0] else ["ppmq://" + (f"{urls[0]}:{client.port}" if client.port else "")]
