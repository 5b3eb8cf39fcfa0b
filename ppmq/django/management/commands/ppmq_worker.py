"""`manage.py ppmq_worker` runs the project's tasks."""

import os
import socket
from argparse import ArgumentParser
from functools import partial
from typing import Any, get_args

from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError

from ppmq.client.times import seconds
from ppmq.client.worker.application import memory_bytes
from ppmq.client.worker.launch import Launcher, Start
from ppmq.client.worker.process import signals
from ppmq.client.worker.supervisor import Supervisor
from ppmq.django.serving import load
from ppmq.protocol.errors import Error


class Command(BaseCommand):
    help = "Run tasks from ppmq. SIGTERM or Ctrl-C lets the running ones finish, and a second one kills them."

    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("--backend", default="default", metavar="ALIAS", help="Serve this entry of TASKS.")
        add(
            "--queue",
            action="append",
            default=[],
            metavar="NAME",
            help="Serve only this queue. Repeat it, or part names by commas. Default: all of QUEUES.",
        )
        add("--concurrency", type=int, default=1, metavar="N", help="Run so many tasks at once. Default: 1.")
        add("--max-jobs", type=int, metavar="N", help="Replace a child process after so many tasks.")
        add("--max-memory", metavar="SIZE", help="Replace one that has grown past this, such as 500MiB.")
        add("--idle", metavar="DURATION", help="Exit after so long without a task, such as 5s.")
        add(
            "--start",
            choices=get_args(Start),
            default="auto",
            help="Whether child processes are forks, or set Django up themselves.",
        )

    def handle(self, *args: str, **options: Any) -> None:
        try:
            self._serve(options)
        except (Error, ImproperlyConfigured) as error:
            raise CommandError(error) from None

    def _serve(self, options: dict[str, Any]) -> None:
        signals.prepare_command()
        idle_seconds = None if options["idle"] is None else seconds(options["idle"])
        queues = [name.strip() for names in options["queue"] for name in names.split(",")]
        settings = {name: options[name] for name in ("concurrency", "max_jobs")}
        settings["max_memory_bytes"] = memory_bytes(options["max_memory"])
        worker_id = f"{socket.gethostname()}:{os.getpid()}"
        loading = partial(load, options["backend"], queues, worker_id, settings)
        launcher = Launcher.loading(loading, options["start"])
        endpoint, topics = launcher.application.endpoint, launcher.application.config.topics
        assert endpoint
        if options["verbosity"]:
            self.stdout.write(
                f"Worker {worker_id} runs the tasks of {', '.join(topics)} at {endpoint.address}"
            )
            self.stdout.flush()
        Supervisor(launcher, endpoint, idle_seconds).run()
