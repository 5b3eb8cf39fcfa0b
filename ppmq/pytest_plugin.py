"""These fixtures are for programs that use ppmq. pytest loads them in every run, so imports are few."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from ppmq.testing import Daemon


@pytest.fixture
def ppmq_config() -> dict[str, Any]:
    """Return the config of `ppmq_daemon`, with the keys of the file. Override or parametrize it."""
    return {}


@pytest.fixture
def ppmq_daemon(ppmq_config: dict[str, Any]) -> Iterator["Daemon"]:
    """Run a real, empty daemon. `ppmq.connect()` reaches it, also in the processes that a test starts."""
    from ppmq.testing import Daemon

    with Daemon(ppmq_config) as daemon, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PPMQ_SOCKET", daemon.socket)
        for name in ("PPMQ_USER", "PPMQ_PASSWORD_FILE"):
            patch.delenv(name, raising=False)
        yield daemon
