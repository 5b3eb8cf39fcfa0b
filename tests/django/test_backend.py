import asyncio
import dataclasses
import json
import os
import threading
import time
from datetime import UTC, datetime, timedelta
from unittest import mock

import pytest
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.test import override_settings
from django.utils import timezone
from django.utils.safestring import mark_safe

import ppmq
from ppmq.django import Backend
from ppmq.django.interface import InvalidTask, backends, exceptions, signals
from tests.django.project import elsewhere, tasks
from tests.django.results import error_classes, finished, reaching
from tests.rig import eventually

pytestmark = pytest.mark.usefixtures("served")
unserved = tasks.echo.using(queue_name="unserved")


def test_a_waiting_task_has_the_result_that_enqueue_returned():
    run_after, before = timezone.now() + timedelta(hours=1), timezone.now()
    task = unserved.using(priority=-7, run_after=run_after)
    result = task.enqueue(1, (2, b"3"), by={4: mark_safe("five"), None: 2**70})
    assert (result.args, result.kwargs) == ([1, [2, "3"]], {"by": {"4": "five", "null": 2**70}})
    assert (result.status, result.attempts, result.started_at, result.task) == ("READY", 0, None, task)
    assert before <= result.enqueued_at <= timezone.now()
    assert len(result.id) < 64
    assert tasks.echo.get_result(result.id) == result
    with pytest.raises(exceptions.TaskResultMismatch):
        tasks.fail.get_result(result.id)


def test_a_result_follows_its_task_and_the_worker_sends_the_signals(served):
    result = tasks.wait_for.using(queue_name="mail").enqueue(gate="first")
    eventually(lambda: reaching(result, "RUNNING").worker_ids[0])
    assert (result.attempts, result.finished_at, result.errors) == (1, None, [])
    running = dataclasses.replace(result)
    served.open("first")
    result = tasks.wait_for.get_result(finished(result).id)
    assert (result.status, result.return_value, result.kwargs) == ("SUCCESSFUL", None, {"gate": "first"})
    assert (result.task.queue_name, result.backend) == ("mail", "default")
    assert (result.worker_ids, result.started_at) == (running.worker_ids, running.started_at)
    assert result.enqueued_at < result.started_at == result.last_attempted_at < result.finished_at
    assert served.signals_of(result) == [["Backend", "RUNNING", []], ["Backend", "SUCCESSFUL", []]]


def test_an_exception_fails_the_task_at_once_and_leaves_a_dead_letter(served):
    result = finished(tasks.fail.enqueue())
    assert (result.status, result.attempts, error_classes(result)) == ("FAILED", 1, [tasks.OutOfStock])
    assert result.errors[0].traceback.startswith("Traceback")
    assert result.errors[0].traceback.endswith("OutOfStock: no kettles\n")
    assert result.started_at < result.finished_at
    assert served.signals_of(result)[1] == ["Backend", "FAILED", ["OutOfStock"]]
    dead = served.daemon.ask(command="DEAD", topic="default", subscriber="django")["messages"]
    assert result.id in [message["Key"] for message in dead]


def test_with_retries_the_result_has_every_attempt(served):
    task = tasks.succeed_in.using(backend="retrying", priority=9)
    result, hopeless = finished(task.enqueue(3)), finished(task.enqueue(4))
    assert result.return_value == [result.id, "RUNNING", 2, 9]
    assert (result.attempts, error_classes(result)) == (3, [KeyError, tasks.OutOfStock])
    assert [error.traceback[-12:] for error in result.errors] == ["'not yet 1'\n", ": not yet 2\n"]
    assert result.started_at < result.last_attempted_at
    assert len(set(result.worker_ids)) == 1
    assert [signal[1] for signal in served.signals_of(result)] == [*["RUNNING"] * 3, "SUCCESSFUL"]
    assert (hopeless.status, error_classes(hopeless)) == ("FAILED", [KeyError, *[tasks.OutOfStock] * 2])
    assert [signal[1] for signal in served.signals_of(hopeless)] == [*["RUNNING"] * 3, "FAILED"]


def test_a_history_that_outgrows_the_progress_keeps_its_count_its_start_and_its_end():
    task = dataclasses.replace(tasks.succeed_in, backend="retrying", max_attempts=50)
    result = finished(task.enqueue(99, "é" * 500))
    assert (result.attempts, len(result.errors), result.errors[0].exception_class) == (50, 50, KeyError)
    assert result.errors[-1].traceback.endswith("é" * 500 + " 50\n")


def test_a_task_may_ask_for_a_retry_where_there_are_none():
    result = finished(tasks.ask_for_retry.enqueue())
    assert (result.status, error_classes(result)) == ("SUCCESSFUL", [ppmq.Retry])


@pytest.mark.parametrize("task", [tasks.wait_for, tasks.await_gate], ids=["plain", "async"])
def test_a_timeout_fails_the_task(served, options, task):
    options(timeout=0.3)
    result = finished(task.enqueue("never"))
    assert (result.status, error_classes(result)) == ("FAILED", [TimeoutError])
    assert served.signals_of(result)[1:] == [["Backend", "FAILED", ["TimeoutError"]]]


@pytest.mark.parametrize(
    ("how", "kind"),
    [
        ("made at run time", tasks.OutOfStock),
        ("group", tasks.OutOfStock),
        ("cancelled", asyncio.CancelledError),
    ],
)
def test_any_exception_has_a_class_that_can_be_imported_and_one_signal(served, how, kind):
    result = finished(tasks.fail_oddly.enqueue(how))
    assert error_classes(result) == [kind]
    assert served.signals_of(result)[1:] == [["Backend", "FAILED", [kind.__name__]]]


def test_a_crash_fails_the_task(served):
    result = finished(tasks.crash.enqueue())
    assert error_classes(result) == [ppmq.TaskFailed]
    assert "exited with status 3" in result.errors[0].traceback
    assert served.signals_of(result)[1:] == [["Backend", "FAILED", ["TaskFailed"]]]


def test_work_that_is_done_is_not_repeated_for_its_value_or_a_receiver():
    result = finished(tasks.return_an_object.using(backend="retrying").enqueue())
    assert (result.status, error_classes(result)) == ("FAILED", [TypeError])
    result = finished(tasks.echo.using(backend="retrying").enqueue("break the receiver"))
    assert (result.status, result.attempts) == ("SUCCESSFUL", 1)


def test_large_arguments_do_not_count_against_the_limit_of_a_result():
    assert finished(tasks.size_of.enqueue("x" * (2 << 20))).return_value == 2 << 20


def test_a_result_that_is_too_large_fails_the_task_and_the_signal_says_so(served):
    result = finished(tasks.text_of.using(backend="retrying").enqueue(2 << 20))
    assert (result.status, result.attempts) == ("FAILED", 1)
    assert "Limits.ResultBytes" in result.errors[0].traceback
    assert served.signals_of(result) == [["Backend", "RUNNING", []], ["Backend", "FAILED", ["Reject"]]]


@pytest.mark.parametrize("is_relative", [False, True])
def test_a_task_does_not_run_before_its_time(is_relative):
    due = timezone.now() + (delay := timedelta(seconds=0.3))
    assert finished(tasks.echo.using(run_after=delay if is_relative else due).enqueue()).started_at >= due


@pytest.fixture
def own_time_zone():
    """After an override Django leaves the process in the project's zone, which other tests must not get."""
    with mock.patch.dict(os.environ):
        yield
    time.tzset()


def test_without_time_zones_the_times_are_naive_and_local(own_time_zone):
    with override_settings(USE_TZ=False, TIME_ZONE="Asia/Tokyo"):
        due = datetime.now() + timedelta(seconds=0.2)
        result = tasks.echo.get_result(finished(tasks.echo.using(run_after=due).enqueue()).id)
        assert result.enqueued_at < result.task.run_after == due <= result.started_at <= datetime.now()


def test_async_tasks_share_a_process_and_the_async_twins_work(served):
    async def main():
        results = [await tasks.await_gate.aenqueue("second") for _ in range(2)]
        for status in ("RUNNING", "SUCCESSFUL"):
            for result in results:
                while result.status != status:
                    await result.arefresh()
            served.open("second")
        return {(await tasks.await_gate.aget_result(result.id)).return_value for result in results}

    assert len(asyncio.run(main())) == 1


def test_each_way_to_enqueue_sends_the_signal():
    heard = []

    def hear(sender, task_result, **_):
        heard.append((sender, task_result))

    signals.task_enqueued.connect(hear)
    results = [unserved.enqueue(), asyncio.run(unserved.aenqueue())]
    assert heard == [(Backend, result) for result in results]


def test_threads_share_one_connection():
    connections = []
    thread = threading.Thread(target=lambda: connections.append(backends["default"]._options().tasks))
    thread.start()
    thread.join()
    assert connections[0] is backends["default"]._options().tasks


@pytest.mark.parametrize("id", ["", "123", None, "0" * 32 + "-default", "0" * 32 + "-other", "0" * 32 + "-#"])
def test_an_unknown_id_has_no_result(id):
    for alias in ("default", "retrying"):
        with pytest.raises(exceptions.TaskResultDoesNotExist):
            backends[alias].get_result(id)
        with pytest.raises(exceptions.TaskResultDoesNotExist):
            asyncio.run(backends[alias].aget_result(id))


def test_the_daemon_is_told_how_long_to_keep_a_result(daemon, options):
    options(["default", "unserved"], RESULT_TTL="1m")
    for task, ttl in ((unserved, "60s"), (dataclasses.replace(unserved, result_ttl=5), "5s")):
        call = daemon.ask(command="CALL", topic="unserved", call=task.enqueue().id[:32], peek=True)
        assert call["message"]["ResultTTL"] == ttl


def test_a_cancelled_task_has_no_result(daemon):
    result = unserved.enqueue()
    daemon.ask(command="CANCEL", topic="unserved", call=result.id[:32])
    with pytest.raises(exceptions.TaskResultDoesNotExist):
        result.refresh()


def test_a_task_outside_a_tasks_module_is_found_by_its_source():
    assert finished(elsewhere.triple.enqueue(2)).return_value == 6


@pytest.mark.parametrize(
    "name",
    [
        "os.system",
        "tests.django.project.tasks.undeclared",
        "tests.django.project.script.main",
        "x" * 300,
        ".",
    ],
    ids=lambda name: name[-20:],
)
def test_a_message_reaches_only_declared_tasks(served, name):
    invocation = {"enqueued_at": datetime.now(UTC).isoformat(), "args": ["touch command"] * ("os" in name)}
    message = {"Payload": json.dumps({"task": name, "args": {"invocation": invocation}}), "Call": name[:99]}
    assert served.daemon.ask(topic="default", messages=[message])["ok"]
    ask = lambda: served.daemon.ask(command="CALL", topic="default", call=name[:99])  # noqa: E731
    eventually(lambda: ask()["state"] == "failed")
    assert ask()["reason"].startswith("the worker has no task")
    assert not {"command", "script was imported"} & {path.name for path in served.folder.iterdir()}
    assert ["an undeclared function ran"] not in served.notes()


@pytest.mark.parametrize(
    ("argument", "error"),
    [(object(), TypeError), (float("nan"), ValueError), ("\ud800", ValueError)],
    ids=["object", "nan", "surrogate"],
)
def test_an_argument_that_is_not_json_is_refused(argument, error):
    with pytest.raises(error):
        unserved.enqueue(argument)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"priority": 101}, "priority must be"),
        ({"priority": 101, "run_after": timedelta(1)}, "priority must be"),
        ({"run_after": datetime(2030, 1, 1)}, "aware"),
        ({"run_after": 60}, "datetime or a timedelta"),
        ({"queue_name": "other"}, "not valid for backend"),
        ({"backend": "retrying", "queue_name": "q" * 31}, "at most 30"),
        ({"backend": "retrying", "queue_name": "a#"}, "wildcards"),
        ({"max_attempts": 0}, "from 1 up"),
        ({"timeout": "soon"}, "soon"),
    ],
)
def test_an_invalid_task_is_refused(changes, complaint):
    with pytest.raises(InvalidTask, match=complaint):
        dataclasses.replace(tasks.echo, **changes)


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"max_attempt": 2}, "did you mean 'max_attempts'"),
        ({"max_attempts": "2"}, "whole number"),
        ({"result_ttl": "long"}, "long"),
        ({"daemon_timeout": [1]}, "not a duration"),
        ({"retry": 5}, "function of the attempt"),
        ({"imports": "shop.jobs"}, "list"),
        ({"prefix": "$"}, "starts with"),
        ({"address": 4680}, "address"),
    ],
)
def test_a_wrong_option_fails_the_system_check_and_enqueue(options, given, complaint):
    assert checks.run_checks() == []
    options(**given)
    [error] = checks.run_checks()
    assert (error.id, complaint in error.msg) == ("ppmq.E001", True), error
    with pytest.raises(ImproperlyConfigured, match=complaint):
        tasks.echo.enqueue()


def test_the_system_check_finds_wrong_queues_and_a_missing_app(options):
    for queues in ("mail", ["a+b"]):
        options(queues)
        assert [each.id for each in checks.run_checks()] == ["ppmq.E002"]
    options()
    with override_settings(INSTALLED_APPS=[]):
        assert {each.id for each in checks.run_checks()} == {"ppmq.W001"}


def test_the_address_option_names_the_daemon(options, tmp_path):
    options(address=tmp_path / "nobody.sock", daemon_timeout=0.1)
    with pytest.raises(ppmq.Unavailable, match=r"nobody\.sock"):
        tasks.echo.enqueue()
