import pytest

from tests.mqtt.device import OPEN, Device
from tests.rig import unused_port


class Broker:
    def __init__(self, daemon, port):
        self.daemon, self.port = daemon, port
        self.devices = []

    def dial(self):
        self.devices.append(Device(self.port))
        return self.devices[-1]

    def connect(self, client_id="", **options):
        return self.dial().connect(client_id, **options)

    def resume(self, client_id, **options):
        return self.connect(client_id, clean=False, **{"SessionExpiryInterval": 600, **options})

    def stats(self):
        """Return the MQTT totals of STATS, after checking that they balance."""
        stats = self.daemon.ask(command="STATS")["mqtt"]
        held = 0
        for counts in stats["clients"].values():
            size = counts["delayed"] + counts["ready"] + counts["in_flight"]
            assert counts["enqueued"] == size + counts["acked"] + counts["expired"] + counts["dropped"]
            held += size
        assert stats["queued"] >= held
        return stats


@pytest.fixture
def broker(serve):
    """Starts a daemon with an Mqtt listener. Keywords are those of `serve`."""
    brokers = []

    def start(listener=None, **config):
        port = unused_port()
        mqtt = {"Listen": f"127.0.0.1:{port}", **(listener or {})}
        brokers.append(Broker(serve(Mqtt=mqtt, **{"Anonymous": OPEN, **config}), port))
        return brokers[-1]

    yield start
    for each in brokers:
        for device in each.devices:
            device.close()
