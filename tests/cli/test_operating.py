import json
import os
import pty
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from click.testing import CliRunner

from ppmq.cli import VERBS, _ppmq
from tests.rig import PATIENCE_S, PPMQ, eventually, payloads


def run(daemon, *words, status=0):
    """Run a verb in this process, which saves starting Python for each one."""
    done = CliRunner().invoke(_ppmq, [*words, "--socket", daemon.socket], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return "\n".join(" ".join(line.split()) for line in done.output.splitlines())


def keyed(key, payload="x", **fields):
    return {"Key": key, "Payload": payload, **fields}


def test_peek_lists_in_order_as_text_and_takes_nothing(serve):
    daemon = serve()
    daemon.connect().publish(keyed("a\x1b[2J", "one\ntwo"), keyed("b", Delay="1h"), *["x"] * 2500)
    shown = run(daemon, "peek", "t", "--limit", "1")
    assert all(text in shown for text in ("1 a\\x1b[2J 0", "ready one\\ntwo", "There are more"))
    assert "delayed until" in run(daemon, "peek", "t", "s", "--key", "b")
    lines = run(daemon, "peek", "t", "--json", "--limit", "9999").splitlines()
    assert [json.loads(line)["offset"] for line in lines] == [1, *range(3, 2503), 2]
    assert "There are more" in run(daemon, "peek", "t", "--json", "--limit", "1000")
    assert daemon.counts()["ready"] == 2501


def test_a_queue_must_be_named_beyond_doubt(serve):
    daemon = serve(Subscribers=[{"Name": "scanner"}, {"Name": "logger"}])
    daemon.connect().publish("x")
    assert "name one: 'logger', 'scanner'" in run(daemon, "purge", "t", "--yes", status=2)
    assert "did you mean 'scanner'" in run(daemon, "purge", "t", "scaner", "--yes", status=1)
    assert "no topic 'u'" in run(daemon, "peek", "u", status=1)
    assert "one topic" in run(daemon, "purge", "#", "--yes", status=2)
    assert "empty" in run(daemon, "delete", "t", "", "--yes", status=2)
    assert daemon.counts("t", "scanner")["ready"] == 1


def test_a_poison_message_is_explained_redriven_and_purged(serve):
    daemon = serve(topic={"MaxAttempts": 1})
    worker = daemon.connect().subscribe()
    worker.publish(keyed("a"), keyed("b"))
    assert f"with pid {os.getpid()}" in run(daemon, "why", "t", "a")
    worker.ok(command="NACK", keys=[1, 2], reason="bad \x1b", **worker.queue)
    assert run(daemon, "pause", "t") == "t -> s: paused"
    assert "s: offset 2 is dead after 1 attempt: bad \\x1b" in run(daemon, "why", "t", "b")
    assert "bad \\x1b" in run(daemon, "dead", "t")
    letter = json.loads(run(daemon, "dead", "t", "--key", "b", "--json"))
    assert (letter["key"], letter["payload"], letter["reason"]) == ("b", "x", "bad \x1b")
    assert run(daemon, "redrive", "t", "--key", "b") == "Requeued 1 dead letter."
    assert all(text in run(daemon, "why", "t", "--offset", "2") for text in ("ready, and next", "! paused"))
    assert run(daemon, "purge", "t", "--dead", "--yes") == "Dropped 1 dead letter."
    assert "not in this queue" in run(daemon, "why", "t", "a")
    worker.pushed.clear()
    assert run(daemon, "resume", "--subscriber", "s") == "t -> s: resumed"
    assert [message["Offset"] for message in worker.take()] == [2]


def test_why_names_the_dial_error(serve):
    daemon = serve(subscriber={"Socket": "/nonexistent/s"})
    daemon.connect().publish("first", keyed("k"))
    eventually(lambda: daemon.counts()["trouble"])
    shown = run(daemon, "why", "t", "k")
    assert "behind 1 message" in shown
    assert "subscriber down: No such file" in shown


@contextmanager
def on_a_terminal(daemon, *words):
    """Start a verb, and provide it with a function that answers its question."""
    keyboard, terminal = pty.openpty()
    pipes = {"stdin": terminal, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*PPMQ, *words], env=daemon.env, **pipes) as verb, open(keyboard, "wb", 0) as keys:
        os.close(terminal)
        yield verb, keys.write


@pytest.mark.parametrize(("answer", "left"), [(b"y\n", ["late"]), (b"\n", ["a", "b", "late"])])
def test_purge_asks_on_a_terminal_and_spares_what_came_after_its_count(serve, answer, left):
    daemon = serve()
    daemon.connect().publish("a", "b")
    assert "would drop 2 messages of t -> s" in run(daemon, "purge", "t", status=2)
    with on_a_terminal(daemon, "purge", "t") as (purge, say):
        assert b"drop 2 messages" in purge.stderr.read1()
        daemon.connect().publish("late")
        say(answer)
        purge.communicate(timeout=PATIENCE_S)
    assert payloads(daemon.connect().subscribe().drain()) == left


@pytest.mark.parametrize(("attempts", "options"), [(1, ["--dead"]), (9, [])])
def test_purge_asks_again_if_messages_failed_while_it_asked(serve, attempts, options):
    daemon = serve(topic={"MaxAttempts": attempts, "RetryDelays": ["1h"]})
    worker = daemon.connect().subscribe()
    worker.publish(*"abc")
    worker.take()
    worker.ok(command="NACK", keys=[3], **worker.queue)
    with on_a_terminal(daemon, "purge", "t", *options) as (purge, say):
        assert b"drop 1 " in purge.stderr.read1()
        worker.ok(command="NACK", keys=[1, 2], **worker.queue)
        say(b"y\nn\n")
        assert b"More have come. This will drop 3 " in purge.communicate(timeout=PATIENCE_S)[1]
    assert daemon.counts()["dropped"] == 0


def test_delete_asks_again_if_the_topic_filled_and_reports_what_went(serve):
    daemon = serve()
    run(daemon, "declare", "u", "w")
    with on_a_terminal(daemon, "delete", "u") as (delete, say):
        assert b"with no messages" in delete.stderr.read1()
        daemon.connect().publish("a", topic="u")
        say(b"y\n")
        assert b"with 1 queued message," in delete.stderr.read1()
        daemon.connect().publish("b", topic="u")
        say(b"y\n")
        assert delete.communicate(timeout=PATIENCE_S)[0] == b"Deleted topic 'u', with 2 queued messages.\n"


def test_a_mistake_in_a_declaration_leaves_all_of_it_undone(serve):
    daemon = serve()
    run(daemon, "declare", "u", "w", "--set", "MaxQueued=1", "--set", "BatchSize=x", status=1)
    run(daemon, "declare", "u", "s", "--set", "MaxQueued=1", "--set", "BatchSize=1", status=1)
    run(daemon, "declare", "u", "w", "--route", "a", "--route", "a#", status=2)
    assert list(daemon.ask(command="STATS")["topics"]) == ["t"]


def test_a_route_narrows_a_queue_that_took_all(serve):
    daemon = serve()
    run(daemon, "declare", "u", "w")
    run(daemon, "declare", "u", "w", "--route", "eu/#")
    assert daemon.counts("u", "w")["routes"] == ["eu/#"]


def test_a_topic_without_a_subscriber_yet_can_be_read_and_purged(serve):
    daemon = serve(Topics=[], AutoCreate=True)
    daemon.connect().publish(keyed("k", "hello"), keyed("other"))
    assert "hello" in run(daemon, "peek", "t")
    assert "drop 1 message of" in run(daemon, "purge", "t", "--key", "k", status=2)
    assert json.loads(run(daemon, "purge", "t", "--yes", "--json")) == {"count": 2}


def test_declare_gives_each_key_to_its_owner_and_delete_says_how_much(serve):
    daemon = serve()
    keys = ("--set", "MaxQueued=5", "--set", "batchsize=1", "--set", "RetryDelays=[1s, 30s]")
    run(daemon, "declare", "u", "w", *keys, "--route", "eu/#")
    run(daemon, "declare", "u", "--cursor", "etl")
    daemon.connect().publish(*(keyed("k", RouteKey=key) for key in ("eu/a", "eu/b", "us")), topic="u")
    assert daemon.counts("u", "w").items() >= {"ready": 2, "max_queued": 5}.items()
    assert len(daemon.connect().subscribe("u", "w").take()) == 1
    assert "MaxQueued" in run(daemon, "declare", "v", "--set", "MaxQueud=5", status=1)
    assert "KEY=VALUE" in run(daemon, "declare", "v", "--set", "Dedupe", status=2)
    assert "config file defines" in run(daemon, "delete", "t", status=1)
    assert "2 queued messages, 3 unread messages" in run(daemon, "delete", "u", status=2)
    assert "with 2 queued messages" in run(daemon, "delete", "--subscriber", "w", "--yes")
    assert "with 3 unread messages" in run(daemon, "delete", "u", "--cursor", "etl", "--yes")
    assert run(daemon, "delete", "u", "--yes") == "Deleted topic 'u', with no messages."
    assert list(daemon.ask(command="STATS")["topics"]) == ["t"]


def test_reload_says_what_it_applies_and_what_needs_a_restart(serve):
    daemon = serve()
    daemon.settings |= {"AutoCreate": True, "SocketMode": "0600"}
    daemon.write_config()
    plan = "AutoCreate: changed\nOnly a restart applies:\nSocketMode: changed"
    assert run(daemon, "reload", "--dry-run") == f"A reload would apply:\n{plan}"
    assert run(daemon, "reload") == f"Applied:\n{plan}"
    daemon.config.write_text("Topics: [")
    assert f"{daemon.config}:" in run(daemon, "reload", status=2)
    daemon.config.write_text("")
    assert "is empty" in run(daemon, "reload", status=2)
    assert not daemon.counts()["orphaned"]


def test_backup_replaces_no_other_kind_of_file(serve):
    daemon = serve()
    config = daemon.config.read_bytes()
    assert "not a ppmq backup" in run(daemon, "backup", str(daemon.config), status=1)
    assert daemon.config.read_bytes() == config


TABS = {
    "bash": """
        eval "$(ppmq completion bash)"
        tab() { COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); COMPREPLY=(); _ppmq_completion ppmq; }
        for words in "pur" "peek t" "peek t s"; do tab ppmq $words; echo "${COMPREPLY[@]}"; done
    """,
    "fish": """
        ppmq completion fish | source
        for words in "pur" "peek t" "peek t s"; complete -C "ppmq $words" | cut -f1; end
    """,
    "zsh": """
        zmodload zsh/zpty
        zpty shell zsh -fi
        zpty -w shell 'autoload -U compinit; compinit -uD; eval "$(ppmq completion zsh)"'
        zpty -w shell $'ppmq pur\\tt\\ts\\t\\C-aecho \\C-e >$HOME/typed; exit'
        zpty -r shell >/dev/null
        cut -d' ' -f2- $HOME/typed
    """,
}


@pytest.mark.parametrize("shell", TABS)
def test_a_shell_completes_verbs_and_the_names_that_are_safe_to_insert(serve, shell):
    if not shutil.which(shell):
        pytest.skip(f"needs the package {shell}")
    daemon = serve(Subscribers=[{"Name": "scanner"}, {"Name": "logger"}])
    for name in ("t$(date)", "tx,y"):
        daemon.connect().ok(command="DECLARE", topic=name)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = {
        **daemon.env,
        "PATH": path,
        "HOME": str(daemon.folder),
        "TERM": "xterm",
        "EDITOR": "",
        "VISUAL": "",
    }
    done = subprocess.run([shell, "-c", TABS[shell]], env=env, capture_output=True, timeout=PATIENCE_S)
    assert done.stdout.split() == [b"purge", b"t", b"scanner"], done.stderr


def test_every_verb_has_an_example_in_its_help():
    helps = {verb: CliRunner().invoke(_ppmq, [verb, "--help"]).output for verb in VERBS}
    assert [verb for verb, text in helps.items() if f"ppmq {verb}" not in text.partition("Example")[2]] == []
