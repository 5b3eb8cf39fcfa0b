import hashlib
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

import ppmq
from ppmq.demo.files import Result, scan
from ppmq.spark.requirements import missing
from tests.rig import PPMQ


@pytest.fixture
def folder(tmp_path):
    (inner := tmp_path / "files/inner").mkdir(parents=True)
    for number in range(300):
        (inner / f"{number}.{'py' if number % 2 else 'txt'}").write_bytes(b"x" * 10)
    return inner.parent


@pytest.fixture
def env(tmp_path_factory):
    """Afterwards, no file and no process of the demo may be left."""
    temporary = tmp_path_factory.mktemp("t")
    yield {**os.environ, "TMPDIR": str(temporary), "PPMQ_NO_SPARK": "1", "PPMQ_USER": "stranger"}
    assert list(temporary.iterdir()) == []
    commands = subprocess.run("cat /proc/[0-9]*/cmdline", shell=True, capture_output=True).stdout
    assert bytes(temporary / "ppmq-demo") not in commands


def demo(env, *words):
    return subprocess.run([*PPMQ, "demo", *words], env=env, capture_output=True, text=True)


def test_no_file_is_missed_whatever_its_name_and_special_files_are_passed_over(folder, env):
    for name in (b"\xff\xfe.py", b"\\xff\\xfe.py", b"new\nline", b"[red]\x1b", "żółw".encode()):
        Path(os.fsdecode(bytes(folder) + b"/" + name)).write_bytes(b"y")
    os.mkfifo(folder / "fifo")
    (folder / "loop").symlink_to(folder)
    (folder / "broken").symlink_to("nowhere")
    done = demo(env, folder, "--json")
    assert done.returncode == 0, done.stderr
    counts = json.loads(done.stdout)
    assert (counts["files"], counts["results"], counts["acked"], counts["bytes"]) == (305, 305, 305, 3005)
    assert (counts["missed"], counts["doubled"]) == (0, 0)
    assert counts["replaced"] == counts["published"] - 305 > 0
    assert "3 symlinks and special files" in done.stderr


def test_it_fails_when_jobs_do_go_missing(folder, env):
    with subprocess.Popen([*PPMQ, "demo", folder], env=env, stdout=subprocess.PIPE, text=True) as process:
        assert any("Published" in line for line in process.stdout)
        process.send_signal(signal.SIGSTOP)
        try:
            [socket] = Path(env["TMPDIR"]).glob("*/mq.sock")
            with ppmq.connect(socket) as mq:
                purged = mq.purge("scan", "scanner", limit=7)
        finally:
            process.send_signal(signal.SIGCONT)
        assert f"files missed {purged}" in " ".join(process.stdout.read().split())
    assert (purged, process.returncode) == (7, 1)


def test_without_java_it_says_how_to_get_the_second_half(folder, env):
    done = demo({**env, "PPMQ_NO_SPARK": "", "JAVA_HOME": str(folder)}, folder)
    assert done.returncode == 0, done.stderr
    for phrase in ("SIGKILL", "No file was missed", "Spark needs Java"):
        assert phrase in done.stdout


def test_without_the_extra_it_says_how_to_get_the_second_half(folder, env, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules.update(pyspark=None, pyarrow=None)")
    done = demo({**env, "PPMQ_NO_SPARK": "", "PYTHONPATH": str(tmp_path)}, folder)
    assert done.returncode == 0, done.stderr
    assert "No file was missed" in done.stdout
    assert "pip install -e '.[spark]'" in done.stdout


@pytest.mark.timeout(300)
def test_with_spark_the_second_half_finds_the_duplicates(folder, env):
    if lack := missing():
        pytest.skip(lack)
    done = demo({**env, "PPMQ_NO_SPARK": ""}, folder)
    assert done.returncode == 0, done.stderr
    assert "300 10 bytes inner/0.txt" in " ".join(done.stdout.partition("Duplicate files")[2].split())


def test_an_empty_folder_is_said_to_be_and_a_missing_one_is_a_wrong_call(tmp_path, env):
    empty, absent = demo(env, tmp_path), demo(env, tmp_path / "absent")
    assert (empty.returncode, "nothing to scan" in empty.stdout) == (0, True)
    assert (absent.returncode, "does not exist" in absent.stderr) == (2, True)


@pytest.mark.parametrize(("send", "ending"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)])
def test_an_interrupted_demo_leaves_nothing_behind(folder, env, send, ending):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*PPMQ, "demo", folder], env=env, start_new_session=True, **pipes) as process:
        assert any(b"Killed" in line for line in process.stdout)
        send(process.pid, ending)
        assert process.communicate()[1] == b""
    assert process.returncode in (-ending, 128 + ending)


def test_a_file_that_cannot_be_read_gets_a_result_without_a_hash(tmp_path):
    (tmp_path / "a.PY").write_bytes(b"abc")
    os.mkfifo(tmp_path / "now a fifo")
    assert scan(tmp_path, b"a.PY") == Result("a.PY", ".py", 3, hashlib.sha256(b"abc").hexdigest())
    assert scan(tmp_path, b"now a fifo") == Result("now a fifo", "", 0, None)
    assert scan(tmp_path, b"gone\xff") == Result("gone\\xff", "", 0, None)
