import subprocess
import sys

import pytest

from ppmq.config.errors import ConfigError
from ppmq.config.settings import Settings
from ppmq.config.store_url import check, resolve
from ppmq.storage.opening import open_store

AWKWARD = "p@ss/w#rd?%41 ${X}"


def test_a_password_from_the_environment_or_a_file_needs_no_escaping(monkeypatch, tmp_path):
    monkeypatch.setenv("SECRET", AWKWARD)
    monkeypatch.setenv("PLACE", "db:5433")
    (path := tmp_path / "unit@1").write_text(f"{AWKWARD}\n")
    for reference in ("${SECRET}", f"${{file:{path}}}"):
        url = resolve(f"postgresql://ppmq:{reference}@${{PLACE}}/mq?sslmode=require&timeout=2s")
        assert (url.password, url.timeout_s, url.options) == (AWKWARD, 2, {"sslmode": "require"})
        assert f"{url} {url!r}" == "postgresql://db:5433/mq postgresql://db:5433/mq"
        assert url.scrub(f"bad\n  {AWKWARD}") == "bad ***"


def test_the_whole_url_may_be_a_secret(monkeypatch):
    monkeypatch.setenv("URL", "rediss://:a%40b@[::1]:7000/2?prefix=mq")
    assert (resolve("${URL}").password, str(resolve("${URL}"))) == ("a@b", "rediss://[::1]:7000/2?prefix=mq")


@pytest.mark.parametrize("hosts", ["a:1,b:2", "a:1,b", "[::1]:1,[::2]", "a,[::2]:2", "a,b", "a,b:2"])
def test_postgresql_takes_several_hosts(hosts):
    url = resolve(f"postgresql://u:p:1,q@{hosts}/mq?sslmode=require")
    assert (str(url), url.password) == (f"postgresql://{hosts}/mq", "p:1,q")


def test_a_secret_is_looked_up_only_when_the_store_is_opened():
    for text, cause in [
        ("${file:/nowhere/unit@a/url}", "Store: cannot read '/nowhere/unit@a/url'"),
        ("${PPMQ_UNSET}", "Store: the environment variable PPMQ_UNSET is not set"),
        ("redis://:${file:/nowhere/secret}@db", "Store: cannot read '/nowhere/secret': No such file"),
    ]:
        check(text)
        with pytest.raises(ConfigError, match=cause):
            open_store(Settings("unused.sock", "mem", text))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("hunter2", "starts with postgresql://"),
        ("sqlite://u:hunter2@db/x", "starts with postgresql://"),
        ("redis://u:hunter2/x@db", "%2F"),
        ("redis://u:1/hunter2@db", "%2F"),
        ("redis://u:hunter2#@db", "%23"),
        ("redis://u:[hunter2@db", "%5B"),
        ("redis://u:${hunter2 }@db", "VARIABLE"),
        ("redis://db/hunter2", "is a number"),
        ("redis://db?hunter2=1", "the options of a redis URL"),
        ("redis://db?ssl_ca=hunter2", "rediss://"),
        ("mysql://u:hunter2@db", "must name its database"),
        ("mysql://db/x?prefix=hunter2;drop", "prefix must be"),
        ("postgresql://a:hunter2,b:1/x", "expected SCHEME"),
        ("postgresql://db?timeout=hunter2", "timeout must be"),
    ],
)
def test_a_bad_url_is_explained_and_never_quoted(text, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        check(text)
    assert "hunter2" not in str(caught.value)


def test_a_missing_driver_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pymysql", None)
    monkeypatch.delitem(sys.modules, "ppmq.storage.remote.mysql", raising=False)
    with pytest.raises(ConfigError, match=r"pip install -e '\.\[mysql\]'"):
        open_store(Settings("unused.sock", "mem", "mariadb://db/x"))


def test_a_plain_daemon_loads_no_driver():
    program = "import sys, ppmq.cli.serve; print({'psycopg', 'pymysql', 'redis'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
