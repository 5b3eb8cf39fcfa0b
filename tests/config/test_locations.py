import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from ppmq.config.loading import ConfigError, load
from ppmq.config.locations import socket_address
from ppmq.config.options import subscriber_options


def agreed(path=None):
    address = socket_address(path)
    assert load(path).settings.server_socket == address
    return address


def test_the_config_is_sought_in_order(home, monkeypatch):
    (home / "configs").mkdir()
    for name in ("etc.yaml", "configs/ppmq.yaml"):
        (home / name).write_text(f"ServerSocket: {name}")
        assert agreed() == name
    for name in ("variable", "flag"):
        (home / name).write_text(f"ServerSocket: {name}")
    monkeypatch.setenv("PPMQ_CONFIG", "variable")
    assert (agreed(), agreed(Path("flag"))) == ("variable", "flag")


@pytest.mark.parametrize("read", [load, socket_address])
def test_a_config_that_was_named_must_exist(monkeypatch, read):
    monkeypatch.setenv("PPMQ_CONFIG", "gone.yaml")
    with pytest.raises(ConfigError, match=r"gone\.yaml: .*No such file"):
        read(None)


def test_without_a_config_all_is_private_and_in_the_xdg_folders(home, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(home))
    monkeypatch.setenv("XDG_DATA_HOME", str(home / "share"))
    loaded = load(None)
    assert (agreed(), loaded.settings.data_path) == (f"{home}/ppmq.sock", f"{home}/share/ppmq")
    assert (loaded.path, loaded.settings.socket_mode, list(home.iterdir())) == (None, 0o600, [])


def test_a_cron_job_finds_the_socket_of_the_login_session(home, monkeypatch):
    session = home / "sessions" / str(os.geteuid())
    session.mkdir(parents=True)
    from_cron = agreed()
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(session))
    assert agreed() == from_cron == f"{session}/ppmq.sock"


@pytest.mark.parametrize("folder", ["", ".", "{home}/missing", "{home}"])
def test_a_runtime_folder_that_is_not_the_users_own_is_passed_over(home, monkeypatch, folder):
    monkeypatch.setenv("XDG_RUNTIME_DIR", folder.format(home=home))
    if folder == "{home}":
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert agreed() == f"{home}/.local/state/ppmq/ppmq.sock"


def test_a_default_too_long_for_a_socket_moves_to_a_private_folder(home, monkeypatch):
    monkeypatch.setenv("HOME", str(home / ("a" * 100)))
    first = agreed()
    monkeypatch.setenv("HOME", str(home / ("b" * 100)))
    assert agreed() != first
    assert Path(first).parent.stat().st_mode & 0o777 == 0o700
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(first)


@pytest.mark.parametrize("kind", ["open", "link", "file"])
def test_that_folder_is_refused_if_others_could_have_prepared_it(home, monkeypatch, kind):
    monkeypatch.setenv("HOME", str(home / ("a" * 100)))
    folder = home / f"ppmq-{os.geteuid()}"
    if kind == "open":
        folder.mkdir()
        folder.chmod(0o777)
    elif kind == "link":
        folder.symlink_to(home)
    else:
        folder.touch()
    with pytest.raises(ConfigError, match="set XDG_RUNTIME_DIR"):
        socket_address(None)


@pytest.mark.parametrize(
    "text",
    [
        "serversocket: ~/mq.sock",
        "x-a: {ServerSocket: /no}\nDataPath: ServerSocket\nSocketGroup: a/b\nServerSocket: ~/mq.sock",
        "x-a: &a ~/mq.sock\nServerSocket: *a",
        "x-a: &a {ServerSocket: ~/mq.sock}\n<<: *a",
    ],
)
def test_a_client_reads_the_socket_as_the_daemon_does(home, text):
    Path("c.yaml").write_text(text)
    assert agreed(Path("c.yaml")) == f"{home}/mq.sock"


@pytest.mark.parametrize("fault", ["Topics: 5", "Topics: [", "Topics:\n\t- a", "A: 1\nA: 2"])
def test_a_client_is_not_stopped_by_a_fault_elsewhere_in_the_file(fault):
    Path("c.yaml").write_text(f"SocketMode: what\nServerSocket: /run/mq.sock\n{fault}")
    assert socket_address(Path("c.yaml")) == "/run/mq.sock"


@pytest.mark.parametrize("text", ["ServerSocket: [/a]", "Topics: [\nServerSocket: /a"])
def test_a_client_never_guesses_when_the_socket_cannot_be_read(text):
    Path("c.yaml").write_text(text)
    with pytest.raises(ConfigError, match=r"c\.yaml:\d: "):
        socket_address(Path("c.yaml"))


def test_a_client_without_a_config_does_not_import_yaml():
    code = (
        "import sys; from ppmq.config import locations; locations._SEARCHED = ();"
        "locations.socket_address(None); print('yaml' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


PATH_KEYS = {
    "DataPath: {}": lambda settings: settings.data_path,
    "ServerSocket: {}": lambda settings: settings.server_socket,
    "Subscribers: [{{Name: s, Socket: {}}}]": lambda settings: settings.subscribers[0].socket,
    "Anonymous: {{}}\nTcp: {{Listen: ':1', Tls: {{Cert: {}}}}}": lambda settings: settings.tcp[0].tls.cert,
}


@pytest.mark.parametrize("key", PATH_KEYS)
def test_variables_in_a_path_are_expanded_unless_it_exists_as_written(key, home, monkeypatch):
    def loaded(path):
        (home / "c.yaml").write_text(key.format(f"'{path}'"))
        found = load(home / "c.yaml")
        return str(home / PATH_KEYS[key](found.settings)), found.warnings

    monkeypatch.setenv("STATE", "/srv/$OTHER")
    monkeypatch.setenv("EMPTY", "")
    assert loaded("$STATE/a${STATE}b/5$") == ("/srv/$OTHER/a/srv/$OTHERb/5$", [])
    for path, cause in {
        "$UNSET/q": "UNSET is not set",
        "$EMPTY/q": "EMPTY is empty",
        "${STATE/q": "NAME",
    }.items():
        with pytest.raises(ConfigError, match=rf"c.yaml:\d: .*{cause}"):
            loaded(path)
    for literal in ("$STATE/q", "$UNSET/q"):
        (home / literal).mkdir(parents=True)
        path, [warning] = loaded(literal)
        assert (path, "are not expanded" in warning) == (str(home / literal), True)
    path, [warning] = loaded("$UNSET/mq.sock")
    assert (path, "are not expanded" in warning) == (str(home / "$UNSET/mq.sock"), True)


def test_a_client_expands_the_sockets_path_as_the_daemon_does(home, monkeypatch):
    (home / "c.yaml").write_text("DataPath: $UNSET\nServerSocket: ${RUN}/mq.sock")
    with pytest.raises(ConfigError, match=r"c\.yaml.* ServerSocket: .* RUN is not set"):
        socket_address(home / "c.yaml")
    monkeypatch.setenv("RUN", "/run/x")
    assert socket_address(home / "c.yaml") == "/run/x/mq.sock"


def test_a_socket_that_a_client_declares_sees_no_variable():
    assert subscriber_options("s", {"Socket": "/run/$HOME"}).socket == "/run/$HOME"
