import os
import signal
import sys

import pytest

from tests.network_rig import (
    AUTH,
    EVERYONE,
    MIB,
    code,
    dial,
    hashed,
    lines,
    logged_in,
    port_of,
    publishing,
    user,
)
from tests.rig import Daemon, eventually, payloads


def test_a_user_publishes_and_receives_once_logged_in(listen_either):
    peer = listen_either().dial()
    assert code(peer.publish("early")) == code(peer.ask(command="STATS")) == code(peer.ask()) == "denied"
    logged_in(peer, "ann").publish("x" * MIB)
    assert payloads(peer.subscribe().drain()) == ["x" * MIB]


def test_frames_behind_an_auth_wait_for_its_outcome(listen_either):
    peer = listen_either(
        Users=[{**user("ann", **EVERYONE), "PasswordHash": hashed(iterations=100_000)}]
    ).dial()
    wrong, right = {**AUTH, "password": "no", "id": 1}, {**AUTH, "command": "auth", "id": 3}
    peer.sock.sendall(lines(wrong, publishing("a", id=2), right, publishing("b" * 300_000, id=4)))
    replies = [peer.read() for _ in range(4)]
    assert [(r["id"], code(r)) for r in replies] == [(1, "denied"), (2, "denied"), (3, "ok"), (4, "ok")]


def test_an_unknown_user_and_a_wrong_password_get_one_answer_and_stay_out_of_the_log(listen):
    daemon = listen(Users=[user("ann"), {"Name": "local", "UnixUser": "54321"}])
    answers = [
        daemon.dial().ask(command="AUTH", user=name, password=password)
        for name, password in [("ann", "secret1"), ("secret2", "x"), ("local", "x"), ("ann", "secret3\x07")]
    ]
    assert all(answer == answers[0] for answer in answers)
    assert code(answers[0]) == "denied"
    assert "failed login from 127.0.0.1 as user 'ann'" in daemon.log()
    assert "secret" not in daemon.log()


def test_a_remembered_password_lets_no_other_in(listen):
    daemon = listen(Users=[user("ann"), {"Name": "bob", "PasswordHash": hashed("his own")}])
    logged_in(daemon.dial(), "ann")
    assert code(daemon.dial().ask(**{**AUTH, "password": "his own"})) == "denied"
    assert code(daemon.dial().ask(**{**AUTH, "user": "bob"})) == "denied"


def test_slow_guesses_hold_up_neither_the_daemon_nor_a_known_user_on_another_host(listen):
    daemon = listen(Users=[user("ann"), {"Name": "slow", "PasswordHash": hashed(iterations=1_000_000)}])
    logged_in(daemon.dial(), "ann")
    guessers = [daemon.dial(source="127.0.0.2") for _ in range(200)]
    for number, guesser in enumerate(guessers):
        guesser.send(id=1, command="AUTH", user="ann", password=f"guess {number}")
    assert code(guessers[0].read()) == "denied"
    assert daemon.connect().publish("a")["ok"]
    logged_in(daemon.dial(), "ann")
    guessers[-1].sock.setblocking(False)
    with pytest.raises(BlockingIOError):
        guessers[-1].sock.recv(1)
    assert daemon.stop(signal.SIGTERM) == 0


def test_the_third_failed_login_ends_the_connection(listen):
    peer = listen().dial()
    assert [code(peer.ask(**{**AUTH, "password": "no"})) for _ in range(3)] == ["denied"] * 3
    assert peer.read() is None


@pytest.mark.parametrize(
    "frame", [{"command": "AUTH"}, {"command": "AUTH", "user": "ann"}, AUTH | publishing("a")]
)
def test_a_malformed_auth_is_invalid(listen, frame):
    peer = listen().dial()
    assert code(peer.ask(**frame)) == "invalid"
    assert code(peer.ask()) == "denied"


def test_a_large_frame_before_the_login_ends_the_connection_with_its_reason(listen_either):
    peer = listen_either().dial()
    peer.send(id=1, **publishing("x" * 8 * MIB))
    reply = peer.read()
    assert (reply["id"], code(reply)) == (1, "too_large")
    assert "FrameBytesBeforeAuth" in reply["error"]["message"]
    assert peer.read() is None


def test_a_stranger_that_only_sends_other_frames_is_cut_off(listen):
    peer = listen().dial()
    peer.sock.sendall(lines(*[{"id": 1}] * 10_000))
    assert len(list(iter(peer.read, None))) == 101


def test_a_client_must_log_in_in_time(listen_either):
    daemon = listen_either(Limits={"FrameTime": "1s"})
    prompt, silent, bare = logged_in(daemon.dial(), "ann"), daemon.dial(), dial(port_of(daemon))
    assert "no login within 1s" in silent.read()["error"]["message"]
    assert silent.read() is None
    with bare:
        while bare.recv(1000):
            pass
    assert prompt.publish("a")["ok"]


def test_anonymous_admits_strangers_and_a_login_replaces_their_rights(listen):
    peer = listen(Anonymous={"Publish": "t"}, Users=[user("ann", Monitor=True)]).dial()
    assert peer.publish("x" * MIB)["ok"]
    assert "has not logged in" in peer.ask(command="STATS")["error"]["message"]
    logged_in(peer, "ann").ok(command="STATS")
    assert code(peer.publish("a")) == "denied"


def test_a_subscribed_connection_cannot_change_its_user(listen):
    peer = logged_in(listen(Users=[user("ann", **EVERYONE), user("bob")]).dial(), "ann").subscribe()
    assert code(peer.ask(**{**AUTH, "user": "bob"})) == "conflict"
    logged_in(peer, "ann").ok(command="UNSUBSCRIBE", subscriber="s")
    assert code(logged_in(peer, "bob").publish("a")) == "denied"


# These test Limits.Connections.


def test_strangers_crowd_out_only_their_own_host(listen_either):
    daemon = listen_either(Limits={"Connections": 3})
    patient = daemon.dial()
    strangers = [dial(port_of(daemon), source="127.0.0.2") for _ in range(20)]
    for stranger in strangers[:-2]:
        assert stranger.recv(1) == b""
    assert daemon.connect().publish("a")["ok"]
    assert logged_in(patient, "ann").publish("b")["ok"]
    for stranger in strangers:
        stranger.close()


def test_anonymous_clients_leave_room_for_known_ones(listen):
    daemon = listen(Limits={"Connections": 2}, Anonymous=EVERYONE)
    assert [code(daemon.dial().ask()) for _ in range(3)] == ["ok", "ok", "too_large"]
    first = logged_in(daemon.dial(), "ann")
    assert daemon.connect().publish("a")["ok"]
    assert code(daemon.dial().ask(**AUTH)) == "too_large"
    first.close()
    eventually(lambda: daemon.dial().ask(**AUTH)["ok"])


# These test the Unix socket.


def test_auth_on_the_unix_socket_changes_nothing(serve):
    peer = serve().connect()
    assert logged_in(peer, "nobody in particular").ask(command="STATS")["ok"]


@pytest.mark.parametrize("spelling", ["name", "uid"])
def test_unix_user_limits_a_local_client_whatever_it_logs_in_as(serve, spelling):
    import pwd

    me = os.geteuid() if spelling == "uid" else pwd.getpwuid(os.geteuid()).pw_name
    peer = serve(Users=[{"Name": "me", "UnixUser": me, "Publish": "t"}, user("boss", Admin=True)]).connect()
    assert peer.publish("a")["ok"]
    assert "user 'me' may not" in logged_in(peer, "boss").ask(command="STATS")["error"]["message"]


def test_unix_user_leaves_other_uids_alone(serve):
    assert serve(Users=[{"Name": "other", "UnixUser": os.geteuid() + 1}]).ask(command="STATS")["ok"]


def test_a_plain_daemon_loads_neither_scram_nor_http(serve):
    daemon = Daemon()
    try:
        daemon.start([sys.executable, "-X", "importtime", "-m", "ppmq"]).ask(**AUTH)
        imports = daemon.log()
    finally:
        daemon.close()
    assert "ppmq.daemon.auth.authenticator" in imports
    assert [name for name in ("scramp", "aiohttp", "wsproto") if name in imports] == []
