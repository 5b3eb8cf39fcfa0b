from tests.worker_harness import workers  # noqa: F401
