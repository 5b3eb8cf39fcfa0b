"""Runs ppmq's command line in a fork of a process that has imported it, which saves most of its start."""

import multiprocessing
import os
import subprocess
import sys

import pytest

from tests.rig import PPMQ, Daemon, eventually

_context = multiprocessing.get_context("forkserver")
# Each fork runs the main script again, which imports pytest.
_context.set_forkserver_preload(["pytest", "ppmq.cli.serve", "ppmq.cli.worker", "ppmq.daemon.server"])
_start_afresh = Daemon.start


class Forked:
    """Imitates as much of Popen as the tests use."""

    def __init__(self, words, env, cwd, log):
        self._process = _context.Process(target=_main, args=(words, env, cwd, log))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("ppmq", timeout)
        return self.poll()

    def send_signal(self, how):
        if self.poll() is None:
            os.kill(self.pid, how)

    def kill(self):
        self._process.kill()


@pytest.fixture(autouse=True)
def forked_daemons(monkeypatch):
    """Import this where tests are about the daemon's clients."""
    monkeypatch.setattr(Daemon, "start", _start_forked)


def _start_forked(daemon, command=PPMQ):
    if command != PPMQ:
        return _start_afresh(daemon, command)
    daemon.write_config()
    (log := daemon.folder / "log").touch()
    daemon.process = Forked(["serve"], daemon.env, daemon.folder, log)
    eventually(daemon._is_listening)
    return daemon


def _main(words, env, cwd, log):
    from ppmq.cli import main

    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = ["ppmq", *words]
    main()
