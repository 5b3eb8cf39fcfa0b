from contextlib import ExitStack

import pytest

from tests.daemon.in_process import Rig
from tests.network_rig import EVERYONE, dial, port_of, user
from tests.rig import Peer, unused_port


@pytest.fixture
def in_process():
    """Starts an engine loop in this process, with the given Settings."""
    with ExitStack() as held:
        yield lambda settings: Rig(settings, held)


@pytest.fixture
def listen(serve, authority):
    """Starts a daemon with a Tcp listener and a user `ann`. Its `dial()` gives a Peer."""
    peers = []

    def start(tls=None, **config):
        listener = {"Listen": f"127.0.0.1:{unused_port()}", **({"Tls": tls} if tls else {})}
        daemon = serve(**{"Tcp": listener, "Users": [user("ann", **EVERYONE)], **config})

        def dial_peer(cert=None, source="127.0.0.1"):
            peers.append(Peer(dial(port_of(daemon), tls and authority.context(cert), source)))
            return peers[-1]

        daemon.dial = dial_peer
        return daemon

    yield start
    for peer in peers:
        peer.close()


@pytest.fixture(params=["tcp", "tls"])
def listen_either(request, listen, authority):
    return lambda **config: listen(authority.tls if request.param == "tls" else None, **config)
