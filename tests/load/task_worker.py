"""The tasks of the load, as a user's program has them.

task_worker.py ADDRESS     runs their worker, which notes each run in the file `runs`
"""

import sys

import ppmq

QUEUE = "tasks"
_RETRIED_EVERY = 10


def define(address, timeout_s=None):
    tasks = ppmq.Tasks(QUEUE, address, timeout=timeout_s)

    # A node that dies costs an attempt of each call that it had relayed.
    @tasks.task(max_attempts=100, result_ttl="1m")
    def square(number: int) -> int:
        if number % _RETRIED_EVERY == 0 and tasks.job().attempt == 1:
            raise ppmq.Retry("10ms")
        with open("runs", "a") as runs:
            runs.write(f"{number}\n")
        return number * number

    return tasks, square


if __name__ == "__main__":
    define(sys.argv[1])[0].run(concurrency=2)
