"""Runs Debian's PostgreSQL, MariaDB and Redis, each durable, in a temporary folder and on loopback."""

import atexit
import functools
import os
import pwd
import shutil
import signal
import subprocess
from contextlib import closing, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from ppmq.config.settings import Settings
from ppmq.config.store_url import resolve
from ppmq.storage.opening import open_store
from tests.rig import PATIENCE_S, eventually, unused_port

REMOTE = ("postgresql", "mysql", "redis")
LASTING = ("leveldb", *REMOTE)
STORES = ("mem", *LASTING)
PASSWORD = "sesame-0451"

_prefixes = (f"test{number}" for number in count())


class Server:
    stop_signal = signal.SIGTERM

    def __init__(self):
        self._folder = TemporaryDirectory(prefix="db")
        self.folder = Path(self._folder.name)
        self.data = self.folder / "data"
        self.port = unused_port()
        self.process = None
        self._user = {}
        if os.geteuid() == 0:  # The servers refuse to run as root.
            nobody = pwd.getpwnam("nobody")
            self._user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
        self.install()

    def url(self, options=""):
        """Return the URL of a new, empty store."""
        return f"{self.address()}?prefix={next(_prefixes)}{options}"

    def start(self):
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                self.command(), cwd=self.folder, stdout=log, stderr=log, process_group=0, **self._user
            )
        eventually(self._answers)
        return self

    def stop(self):
        self.process.send_signal(self.stop_signal)
        self.process.wait(PATIENCE_S)

    def close(self):
        if self.process and self.process.poll() is None:
            self.stop()
        self._folder.cleanup()

    def run(self, *words):
        subprocess.run(words, cwd=self.folder, check=True, capture_output=True, **self._user)

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with closing(self.driver.Database(resolve(self.address()))) as database, suppress(*database.faults):
            database.connect()
            database.fence()
            return True


class PostgreSQL(Server):
    stop_signal = signal.SIGINT  # With this signal, it does not wait for clients.

    def install(self):
        self.driver = _driver("postgresql")
        (self.folder / "password").write_text(PASSWORD)
        initdb = _program("initdb", "postgresql")
        self.run(initdb, self.data, "--no-sync", "--username=ppmq", "--pwfile=password", "--auth=password")

    def command(self):
        return [
            _program("postgres", "postgresql"),
            "-D",
            self.data,
            "-k",
            "",
            "-h",
            "127.0.0.1",
            "-p",
            str(self.port),
        ]

    def address(self):
        return f"postgresql://ppmq:{PASSWORD}@127.0.0.1:{self.port}/postgres"


class MariaDB(Server):
    def install(self):
        self.driver = _driver("mysql")
        self._options = ["--no-defaults", f"--datadir={self.data}", f"--tmpdir={self.folder}"]
        self.run(_program("mariadb-install-db", "mariadb-server"), *self._options, "--skip-test-db")
        (self.folder / "init.sql").write_text(
            "CREATE DATABASE IF NOT EXISTS ppmq;\n"
            f"GRANT ALL ON ppmq.* TO ppmq@'127.0.0.1' IDENTIFIED BY '{PASSWORD}';\n"
        )

    def command(self):
        network = ["--bind-address=127.0.0.1", f"--port={self.port}", "--skip-name-resolve"]
        files = [f"--socket={self.folder}/socket", f"--init-file={self.folder}/init.sql"]
        return [_program("mariadbd", "mariadb-server"), *self._options, *network, *files]

    def address(self):
        return f"mysql://ppmq:{PASSWORD}@127.0.0.1:{self.port}/ppmq"


class Redis(Server):
    def install(self):
        self.driver = _driver("redis")
        self.run("mkdir", self.data)
        self.options = {"appendonly": "yes", "appendfsync": "always", "save": "", "requirepass": PASSWORD}

    def command(self):
        options = {"bind": "127.0.0.1", "port": str(self.port), "dir": self.data, **self.options}
        words = (word for name, value in options.items() for word in (f"--{name}", value))
        return [_program("redis-server", "redis-server"), *words]

    def address(self):
        return f"redis://:{PASSWORD}@127.0.0.1:{self.port}/0"


SERVERS = {"postgresql": PostgreSQL, "mysql": MariaDB, "redis": Redis}


@functools.cache
def server(kind):
    """Return the server that the whole run shares. A test that stops it must start it again."""
    started = SERVERS[kind]()
    atexit.register(started.close)
    return started.start()


def store_config(kind, folder):
    """Return the config's keys for a new, empty store of this kind."""
    data_path = "mem" if kind == "mem" else str(folder)
    return {"DataPath": data_path, "Store": server(kind).url() if kind in REMOTE else None}


def store_settings(kind, folder, **others):
    config = store_config(kind, folder)
    return Settings("unused.sock", config["DataPath"], config["Store"], **others)


def new_store(kind, folder, max_bytes=None):
    return closing(open_store(store_settings(kind, folder, max_disk_bytes=max_bytes)))


def _driver(kind):
    return pytest.importorskip(
        f"ppmq.storage.remote.{kind}", reason=f"needs ppmq[{kind}]", exc_type=ImportError
    )


def _program(name, package):
    folders = [os.environ["PATH"], "/usr/sbin", *map(str, Path("/usr/lib/postgresql").glob("*/bin"))]
    return shutil.which(name, path=os.pathsep.join(folders)) or pytest.skip(f"needs the package {package}")
