"""Each way of installing ppmq gives a program that runs its demo, away from the source."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = ["ppmq", "scripts", "systemd", "pyproject.toml", "constraints.txt", "README.md", ".gitignore"]

pytestmark = pytest.mark.timeout(600)


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def pip(python, *arguments):
    run(sys.executable, "-m", "pip", "--python", python, *arguments, "-c", ROOT / "constraints.txt")


@pytest.fixture
def source(tmp_path):
    source = tmp_path / "a checkout"
    source.mkdir()
    run("cp", "-r", *SOURCES, source, cwd=ROOT)
    return source


@pytest.fixture
def away(tmp_path, monkeypatch):
    """The working directory, which holds 30 files to scan in `files`."""
    (tmp_path / "away/files").mkdir(parents=True)
    for number in range(30):
        (tmp_path / f"away/files/{number}.txt").write_text(str(number))
    monkeypatch.chdir(tmp_path / "away")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("PPMQ_NO_SPARK", "1")
    return tmp_path / "away"


def install_and_run_demo(requirement, source, away):
    run(sys.executable, "-m", "venv", "--without-pip", away / "venv")
    pip(away / "venv/bin/python", "install", "--no-compile", requirement)
    shutil.rmtree(source)
    return run(away / "venv/bin/ppmq", "demo", "files").stdout


def test_a_wheel_runs_the_demo_and_carries_the_units(source, away):
    pip(sys.executable, "wheel", "--no-deps", "--wheel-dir", away, source)
    [wheel] = away.glob("ppmq-*.whl")
    assert "30 files" in install_and_run_demo(wheel, source, away)
    carried = away / "venv/share/ppmq/systemd"
    assert sorted(os.listdir(carried)) == sorted(os.listdir(ROOT / "systemd"))
    assert (
        "/run/ppmq/mq.sock"
        in run(away / "venv/bin/ppmq", "check", "--config", carried / "config.yaml").stdout
    )


@pytest.mark.skipif(not shutil.which("git"), reason="needs the package git")
def test_an_install_from_a_git_url_runs_the_demo(source, away, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        run(*git, *arguments)
    assert "30 files" in install_and_run_demo(f"git+{source.as_uri()}", source, away)


def test_the_script_sets_up_once_even_after_an_interruption_and_beside_itself(source, away):
    (source / ".venv/bin").mkdir(parents=True)  # all that an interrupted run made
    (away / "link").symlink_to(source / "scripts/ppmq")
    with subprocess.Popen(
        [away / "link", "--version"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as other:
        demo = run(source / "scripts/ppmq", "demo", "files")
        version, progress = other.communicate()
    assert version.startswith("ppmq ")
    assert "30 files" in demo.stdout
    assert (progress + demo.stderr).count("installing ppmq") == 1

    [module] = source.glob(".venv/lib/*/site-packages/click/core.py")
    module.unlink()
    (source / ".venv/installed-ppmq").write_text("")  # as when pip is interrupted
    assert run(away / "link", "--version").stdout == version
    assert run(away / "link", "--version").stderr == ""
