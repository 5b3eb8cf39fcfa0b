"""Tests bridges and certificates through a follower."""

import subprocess
from contextlib import closing

from tests.mqtt.device import OPEN, Device
from tests.network_rig import Certificates, port_of
from tests.rig import PPMQ, eventually, unused_port


def test_a_follower_relays_a_bridge_and_the_user_of_a_certificate(cluster, serve, authority, tmp_path):
    far = serve(Mqtt={"Listen": f"127.0.0.1:{unused_port()}"}, Anonymous=OPEN)
    certificates = Certificates(tmp_path, authority)
    bridge = {"Name": "cloud", "Url": f"mqtt://{far.settings['Mqtt']['Listen']}", "Out": ["t/#"]}
    nodes = cluster(Bridges=[bridge], AnyUser={"Publish": ["t/%u"]})
    nodes.form("a")
    follower = nodes.add("b", Mqtt={"Listen": f"127.0.0.1:{unused_port()}", "Tls": certificates.tls})
    eventually(follower.is_healthy)
    with closing(Device(port_of(follower, "Mqtt"), certificates.context("dev1"))) as device:
        device.connect("")
        assert (device.publish("t/dev1", "x"), device.publish("t/other", "x")) == (0, 0x87)
    with subprocess.Popen([*PPMQ, "bridge"], env=follower.env) as process:
        try:
            eventually(lambda: far.counts()["ready"] == 1)
        finally:
            process.kill()


def test_a_relayed_client_without_a_certificate_does_not_take_the_name_in_its_nodes(cluster, tmp_path):
    import trustme

    ca, ca_file, cert_file = trustme.CA(), str(tmp_path / "ca.pem"), str(tmp_path / "node.pem")
    ca.cert_pem.write_to_path(ca_file)
    ca.issue_cert("127.0.0.1", common_name="node").private_key_and_cert_chain_pem.write_to_path(cert_file)
    _, follower = cluster(
        cluster={"Ca": ca_file},
        tls={"Cert": cert_file, "ClientCa": ca_file, "UserFromCert": True},
        Users=[{"Name": "node", **OPEN}],
        Anonymous={"Publish": ["t/open"], "Monitor": True},
    ).form("ab")
    device = follower.device().connect("")
    assert (device.publish("t/open", "x"), device.publish("t/shut", "x")) == (0, 0x87)
