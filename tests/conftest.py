import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from tests.network_rig import Authority
from tests.rig import Daemon

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
# A shell starts a background job with SIGINT ignored, and the programs that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def serve():
    """Starts a real daemon. Keywords are keys of the config.

    Unless Topics is given, there is a topic `t` with the options in `topic`, for a subscriber `s` with
    those in `subscriber`.
    """
    daemons = []

    def start(topic=None, subscriber=None, **config):
        if "Topics" not in config:
            config.setdefault("Subscribers", [{"Name": "s", **(subscriber or {})}])
            names = [entry["Name"] for entry in config["Subscribers"]]
            config["Topics"] = [{"Name": "t", "Subscribers": names, **(topic or {})}]
        daemons.append(Daemon(**config))
        return daemons[-1].start()

    yield start
    logs = [daemon.log() for daemon in daemons]
    for daemon in daemons:
        daemon.close()
    for log in logs:
        assert "Traceback" not in log, log


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("ca"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """In parallel, a file's tests stay together. So do all of Spark's, which go first as the longest."""
    for item in items:
        is_spark = item.path.parent.name == "spark"
        item.add_marker(pytest.mark.xdist_group("spark" if is_spark else item.nodeid.partition("::")[0]))
    items.sort(key=lambda item: item.path.parent.name != "spark")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _without_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _without_skip((yield))


def _without_skip(report):
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI allows no skip: {report.longrepr}"
    return report
