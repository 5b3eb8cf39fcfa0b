"""One Spark session for the whole folder, as each takes ten seconds to start."""

from contextlib import nullcontext

import pytest
from click.testing import CliRunner

import ppmq
import ppmq.spark
from ppmq.cli import _ppmq
from ppmq.config.loading import load
from ppmq.spark.requirements import missing


def pytest_pycollect_makemodule():
    if lack := missing():
        pytest.skip(lack)


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    from ppmq.spark.launch import running_spark

    log = tmp_path_factory.mktemp("spark") / "log"
    with running_spark("local[2]", log) as session:
        session.conf.set("spark.sql.shuffle.partitions", 2)
        yield session


@pytest.fixture
def session(spark):
    ppmq.spark.register(session := spark.newSession())
    return session


@pytest.fixture
def runner(spark, monkeypatch):
    from ppmq.spark import launch
    from ppmq.spark.pipelines import runner

    for module in (launch, runner):
        monkeypatch.setattr(module, "running_spark", lambda *_: nullcontext(spark))
    return runner


@pytest.fixture
def run_once(runner, capfd):
    """As `ppmq pipeline run --once`, in the shared session. Returns each last line of progress."""

    def run(daemon, **options):
        settings = load(daemon.config).settings
        capfd.readouterr()
        runner.run(settings, settings.pipelines, ppmq.Endpoint(daemon.socket), once=True, **options)
        return capfd.readouterr().out.splitlines()[-len(settings.pipelines) :]

    return run


@pytest.fixture
def verb(runner):
    """Runs a verb of the command line in the shared session, and returns what it printed."""

    def invoke(daemon, *words, exit_code=0):
        result = CliRunner().invoke(_ppmq, list(map(str, words)), env=daemon.env, catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result.output

    return invoke


@pytest.fixture
def serve_pipeline(serve):
    """A daemon with pipeline `p` from `in`, by default to `out`. Subscriber `s` has `out` and `bad`."""

    def start(source=None, out=None, bad=None, others=(), **pipeline):
        return serve(
            Subscribers=[{"Name": "s", "BatchSize": 5000}],
            Topics=[
                {"Name": "in", **(source or {})},
                {"Name": "other", **(source or {})},
                {"Name": "out", "Subscribers": ["s"], **(out or {})},
                {"Name": "bad", "Subscribers": ["s"], **(bad or {})},
            ],
            Pipelines=[{"Name": "p", "From": "in", "To": {"Topic": "out"}, **pipeline}, *others],
        )

    return start
