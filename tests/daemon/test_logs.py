import os
import re
import signal
import subprocess

from tests.rig import PPMQ, Daemon, eventually


def test_repeats_are_held_back_and_then_counted(serve):
    daemon = serve()
    client = daemon.connect()
    for number in range(500):
        client.send(topic=f"no\nsuch {number}", messages=[{"Payload": "private"}])
    client.ok()
    daemon.stop(signal.SIGTERM)
    log = daemon.log()
    shown = len(re.findall(r"WARNING refused a frame", log))
    assert shown + sum(map(int, re.findall(r"(\d+) more like this", log))) == 500
    assert shown < 100
    assert "private" not in log
    assert all(re.match(r"\d{4}-", line) for line in log.splitlines())


def test_the_log_says_who_mended_or_destroyed_what(serve):
    daemon, queue = serve(), {"topic": "u", "subscriber": "w"}
    admin = daemon.connect()
    admin.ok(command="DECLARE", **queue)
    admin.publish({"Key": "private", "Payload": "x"}, topic="u")
    admin.ok(command="PURGE", keys=["private"], **queue)
    for command in ("DELETE", "RELOAD"):
        admin.ok(command=command, dry_run=True, **queue)
    for command in ("PAUSE", "RESUME", "REDRIVE", "DELETE"):
        admin.ok(command=command, **queue)
    admin.ok(command="BACKUP")
    daemon.process.send_signal(signal.SIGHUP)
    eventually(lambda: "reloaded" in daemon.log())
    who, what = f"by pid {os.getpid()} (uid {os.geteuid()})", "of topic 'u', subscriber 'w'"
    assert re.findall(r"INFO ([A-Z]{2}.*)", daemon.log()) == [
        f"PURGE {what} {who}: dropped 1 waiting",
        f"PAUSE {what} {who}",
        f"RESUME {what} {who}",
        f"REDRIVE {what} {who}: requeued 0",
        f"DELETE {what} {who}",
        f"BACKUP {who}",
        "RELOAD by SIGHUP",
    ]


def test_in_the_journal_a_line_has_a_priority_and_no_time():
    daemon, (journal, stderr) = Daemon(Typo=1), os.pipe()
    daemon.write_config()
    stream = os.fstat(stderr)
    env = {**daemon.env, "JOURNAL_STREAM": f"{stream.st_dev}:{stream.st_ino}"}
    daemon.process = subprocess.Popen([*PPMQ, "serve"], env=env, stderr=stderr)
    os.close(stderr)
    with open(journal) as lines:
        warning, news = lines.readline(), lines.readline()
        daemon.close()
    assert warning.startswith(f"<4>{daemon.config}")
    assert news.startswith("<6>serving on")


def test_in_the_journal_the_cause_of_a_failed_start_is_an_error(tmp_path):
    (config := tmp_path / "config.yaml").write_text("Topics: [")
    with (tmp_path / "journal").open("w") as journal:
        stream = os.fstat(journal.fileno())
        env = {**os.environ, "JOURNAL_STREAM": f"{stream.st_dev}:{stream.st_ino}"}
        subprocess.run([*PPMQ, "serve", "--config", config], env=env, stderr=journal)
        piped = subprocess.run([*PPMQ, "serve", "--config", config], env=env, stderr=subprocess.PIPE)
    assert (tmp_path / "journal").read_text().startswith(f"<3>ppmq: {config}")
    assert piped.stderr.startswith(b"ppmq: ")
