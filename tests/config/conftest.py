import tempfile
from pathlib import Path

import pytest

from ppmq.config import locations


@pytest.fixture(autouse=True)
def home(monkeypatch):
    """Set up a machine with no config and no login, in a folder short enough for sockets."""
    with tempfile.TemporaryDirectory(prefix="ppmq", dir="/tmp") as name:
        home = Path(name)
        for variable in ("PPMQ_CONFIG", "XDG_RUNTIME_DIR", "XDG_DATA_HOME", "XDG_STATE_HOME"):
            monkeypatch.delenv(variable, raising=False)
        monkeypatch.setenv("HOME", name)
        monkeypatch.setattr(locations, "_SEARCHED", (locations._SEARCHED[0], home / "etc.yaml"))
        monkeypatch.setattr(locations, "_USER_RUNTIME_FOLDERS", home / "sessions")
        monkeypatch.setattr(locations, "_SHARED_TEMPORARY", home)
        with monkeypatch.context() as inside:
            inside.chdir(home)
            yield home
