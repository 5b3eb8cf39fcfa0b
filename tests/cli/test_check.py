import json
import subprocess
import sys

import pytest

from tests.network_rig import user

CONFIG = """\
ServerSocket: mq.sock
DataPath: "data\\e[2J"
Subscribers: [{Name: s, Socket: s.sock}]
Topics:
  - Name: t
    Subscribers: [{Name: s, Route: a/#}]
    Dedupe: true
    AckRequired: true
"""


@pytest.fixture
def check(tmp_path):
    def run(text, *arguments):
        (tmp_path / "c.yaml").write_text(text)
        command = [sys.executable, "-m", "ppmq", "check", "--config", "c.yaml", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run


def test_check_says_what_a_config_sets_up_and_creates_nothing(check, tmp_path):
    result = check(CONFIG)
    assert result.returncode == 0
    assert result.stdout.splitlines() == [
        "c.yaml is valid.",
        "  socket      mq.sock (mode 0660)",
        "  data        'data\\x1b[2J'",
        "  subscriber  s is dialled at s.sock",
        "  topic       t -> s [a/#] (dedupe)",
    ]
    assert result.stderr.startswith("ppmq: warning: c.yaml:8: ")
    assert [path.name for path in tmp_path.iterdir()] == ["c.yaml"]


def test_check_prints_json_with_the_warnings_in_it(check):
    result = check(CONFIG, "--json")
    report = json.loads(result.stdout)
    assert (report["ok"], report["socket"], result.stderr) == (True, "mq.sock", "")
    assert report["topics"] == {"t": {"subscribers": {"s": ["a/#"]}}}
    assert "AckRequired" in report["warnings"][0]


def test_a_bad_config_exits_with_2_and_one_line(check):
    cause = "c.yaml:1: AutoCreate: 'perhaps' is neither true nor false"
    plain, as_json = check("AutoCreate: perhaps"), check("AutoCreate: perhaps", "--json")
    assert (plain.returncode, plain.stdout, plain.stderr) == (2, "", f"ppmq: {cause}\n")
    assert (as_json.returncode, json.loads(as_json.stdout)) == (2, {"ok": False, "error": cause})


def test_check_lists_listeners_and_users_but_no_hash(check, authority):
    users = [user("ann", Publish=["a/#", "b"], Deny=["a/x"]), {"Name": "op", "UnixUser": "0", "Admin": True}]
    listeners = {"Tcp": {"Listen": ":4680", "Tls": authority.tls}, "Mqtt": {"Listen": "127.0.0.1:1883"}}
    config = json.dumps({**listeners, "Users": users, "Anonymous": {}})
    plain, as_json = check(config).stdout, check(config, "--json").stdout
    assert plain.splitlines()[3:] == [
        "  listener    Tcp on :4680, with TLS",
        "  listener    Mqtt on 127.0.0.1:1883, without TLS",
        "  user        ann (password) may publish to a/# b; denied a/x",
        "  user        op (Unix user 0) may administer",
        "  user        $anonymous (no login) may do nothing",
    ]
    report = json.loads(as_json)
    assert report["listeners"][0] == {"kind": "Tcp", "listen": ":4680", "tls": True}
    assert (report["users"]["ann"]["publish"], "SCRAM" in plain + as_json) == (["a/#", "b"], False)
