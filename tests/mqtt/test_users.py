"""Tests the users that come from a PasswordFile or a certificate, and rights with `%u` and `%c`."""

import shutil
import subprocess
from contextlib import closing
from http.client import HTTPSConnection

import pytest
from argon2 import PasswordHasher

from ppmq.config.errors import ConfigError
from ppmq.config.listeners import TlsSettings
from ppmq.config.users import Rights
from ppmq.daemon.auth.password_file import read_password_file
from ppmq.engine.core.access import ANONYMOUS, Access
from tests.mqtt.device import OPEN, Device
from tests.network_rig import PASSWORD, Certificates, code, dial, logged_in, port_of, user
from tests.rig import Peer, unused_port

OWN = {"Publish": ["dev/%u/#"], "Subscribe": ["cmd/%c/#"], "Deny": ["dev/%u/config"]}
needs_passwd = pytest.mark.skipif(not shutil.which("mosquitto_passwd"), reason="needs the package mosquitto")


def add_user(path, name, *options):
    path.touch(0o600)
    subprocess.run(
        ["mosquitto_passwd", *options, "-b", path, name, "sésame"], check=True, capture_output=True
    )


@pytest.mark.parametrize(
    ("name", "client_id", "granted", "denied"),
    [
        ("ann", "pad", ("ann/#", "x/pad", "a%u"), ("d/ann/pad",)),
        ("ann", None, ("ann/#", "a%u"), ("d/ann/+",)),
        (ANONYMOUS, "pad", ("x/pad", "a%u"), ("d/+/pad",)),
        ("a/b", "+", ("a%u",), ("d/+/+",)),
        ("#", "a#", ("a%u",), ("d/+/+",)),
        ("%c", "%u", ("%c/#", "x/%u", "a%u"), ("d/%c/%u",)),
    ],
)
def test_a_placeholder_stands_for_a_fit_name_and_otherwise_grants_nothing(name, client_id, granted, denied):
    filters = ("%u/#", "x/%c", "a%u")
    rights = Rights(publish=filters, subscribe=filters, subscribers=filters, deny=("d/%u/%c",))
    assert Access.of(name, rights, client_id) == Access(name, granted, granted, denied, granted)


def test_a_client_id_cannot_reach_the_daemon_s_own_names():
    assert not Access.of("ann", Rights(subscribe=("%c/#",)), "$drops").may_read("$drops")


@needs_passwd
def test_a_password_file_logs_users_in_with_their_own_rights_or_those_of_any_user(broker, tmp_path):
    for name in ("dev1", "dev2", "listed", "local", "ann"):
        add_user(tmp_path / "passwd", name)
    users = [{"Name": "listed", **OPEN}, {"Name": "local", "UnixUser": "nobody", **OPEN}, user("ann")]
    tcp = {"Listen": f"127.0.0.1:{unused_port()}"}
    mq = broker(PasswordFile=str(tmp_path / "passwd"), AnyUser=OWN, Users=users, Anonymous=None, Tcp=tcp)
    one, two, listed = (
        mq.connect(f"id-{name}", login=(name, "sésame")) for name in ("dev1", "dev2", "listed")
    )
    assert [one.publish(f"dev/{name}", "x") for name in ("dev1/a", "dev2/a", "dev1/config")] == [
        0,
        0x87,
        0x87,
    ]
    assert (one.subscribe("#"), two.subscribe("cmd/id-dev1/#"), two.subscribe("#")) == (1, 0x87, 1)
    for name in ("cmd/id-dev1/a", "cmd/id-dev2/a"):
        listed.publish(name, name)
    assert (one.drain(1), two.drain(1)) == (["cmd/id-dev1/a"], ["cmd/id-dev2/a"])
    logins = [("dev1", "wrong"), ("local", "sésame"), ("ann", "sésame"), ("ann", PASSWORD)]
    assert [mq.connect(login=login).reason for login in logins] == [0x86, 0x86, 0x86, 0]
    with closing(logged_in(Peer(dial(port_of(mq.daemon))), "dev2", "sésame")) as peer:
        assert code(peer.publish({"Payload": "x", "RouteKey": "dev/dev2/a"}, topic="$mqtt")) == "ok"
        assert code(peer.publish({"Payload": "x", "RouteKey": "dev/dev1/a"}, topic="$mqtt")) == "denied"
    subprocess.run(["mosquitto_passwd", "-D", tmp_path / "passwd", "dev1"], check=True)
    assert mq.daemon.ask(command="RELOAD")["changes"] == ["PasswordFile: its users or passwords are new"]
    assert one.dismissal() == 0x87
    two.ping()


@needs_passwd
def test_each_kind_of_hash_is_read_from_a_file_as_editors_save_it(tmp_path):
    add_user(path := tmp_path / "passwd", "new")
    add_user(path, "old one", "-H", "sha512")
    text = f"# Users\n\n{path.read_text()}  newest:{PasswordHasher(1, 64, 1).hash('sésame')} "
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    outcomes = {
        name: (h.matches("sésame"), h.matches("sesame")) for name, h in read_password_file(path).items()
    }
    assert outcomes == dict.fromkeys(("new", "old one", "newest"), (True, False))


HASH = f"$7$101${'A' * 16}${'A' * 86}=="


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"a:hunter2\n", ":1: expected NAME:HASH"),
        (b"\nhunter2\n", ":2: expected NAME:HASH"),
        (f"a:{HASH}\na:{HASH}".encode(), ":2: user 'a' is there twice"),
        (f"$anonymous:{HASH}".encode(), "starts with \\$"),
        (f":{HASH}".encode(), "name is empty"),
        (f"a:{HASH}".encode("utf-16"), "is not UTF-8"),
    ],
)
def test_a_bad_password_file_is_explained_without_its_secrets(tmp_path, content, cause):
    (tmp_path / "passwd").write_bytes(content)
    with pytest.raises(ConfigError, match=cause) as raised:
        read_password_file(tmp_path / "passwd")
    assert "hunter2" not in str(raised.value)


def test_a_device_that_gets_a_password_keeps_its_anonymous_session_and_then_owns_it(broker):
    mq = broker(Users=[user("ann", Subscribe=["a"])], Limits={"Sessions": 2, "Subscriptions": 1})
    device, pub = mq.resume("device"), mq.connect()
    device.subscribe("#")
    device.leave()
    for name in "ab":
        pub.publish(name, name)
    device = mq.resume("device", login=("ann", PASSWORD))
    assert (device.resumed, device.drain(1), device.subscribe("a")) == (1, ["a"], 0x97)
    assert mq.connect("another").subscribe("a") == 1
    mq.daemon.restart()
    assert mq.connect("device").reason == 0x87


def test_a_factory_login_counts_as_none_only_where_nobody_has_a_password(broker):
    mq = broker()
    for version, password in ((4, "admin"), (5, b"\xff")):
        assert mq.connect("device", version=version, login=("admin", password)).reason == 0
    assert mq.stats()["clients"]["device"]["user"] == ANONYMOUS
    mq.daemon.settings["Users"] = [user("ann")]
    mq.daemon.write_config()
    mq.daemon.connect().ok(command="RELOAD")
    assert mq.connect(login=("admin", "admin")).reason == 0x86


def test_a_certificate_names_its_user_on_every_kind_of_listener(serve, authority, tmp_path):
    certificates = Certificates(tmp_path, authority)
    listeners = {
        key: {"Listen": f"127.0.0.1:{unused_port()}", "Tls": certificates.tls} for key in ("Mqtt", "Tcp")
    }
    listeners["Http"] = {"Listen": f"127.0.0.1:{unused_port()}", "Tls": certificates.tls, "Origins": ["*"]}
    users = [user("ann", **OPEN), {"Name": "local", "UnixUser": "nobody"}]
    daemon = serve(**listeners, AnyUser={"Publish": ["t/%u"]}, Users=users, Anonymous=OPEN)

    def outcomes(*names):
        context = certificates.context(*names)
        with closing(Device(port_of(daemon, "Mqtt"), context)) as device:
            reason = device.connect("", login=("ann", PASSWORD)).reason
            by_mqtt = reason or [device.publish(name, "x") for name in ("t/dev1", "t/other")]
        with closing(Peer(dial(port_of(daemon), context))) as peer:
            by_frames = code(peer.ask(command="AUTH", user="ann", password=PASSWORD))
            if by_frames == "ok":
                by_frames = [code(peer.publish({"Payload": "x", "RouteKey": k})) for k in ("dev1", "other")]
        return by_mqtt, by_frames, [post(context, "dev1"), post(context, "other")]

    def post(context, route_key, **headers):
        with closing(HTTPSConnection("127.0.0.1", port_of(daemon, "Http"), context=context)) as http:
            http.request("POST", f"/topics/t?route_key={route_key}", "x", headers)
            return http.getresponse().status

    assert outcomes("dev1") == ([0, 0x87], ["ok", "denied"], [200, 403])
    for names in ((), ("dev1", "dev2"), ("$anonymous",), ("a$b",), ("local",)):
        assert outcomes(*names) == (0x87, "denied", [403, 403]), names
    assert post(certificates.context("dev1"), "dev1", Origin="https://elsewhere.example") == 403
    with closing(Device(port_of(daemon, "Mqtt"), certificates.context("dev1"))) as device:
        device.connect("")
        daemon.connect().ok(command="RELOAD")
        device.ping()
        del daemon.settings["AnyUser"]
        daemon.write_config()
        daemon.connect().ok(command="RELOAD")
        assert device.dismissal() == 0x87


def test_user_from_cert_needs_a_client_ca():
    with pytest.raises(ValueError, match="needs ClientCa"):
        TlsSettings("cert.pem", user_from_cert=True)
