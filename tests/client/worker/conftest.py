from tests.forked import forked_daemons  # noqa: F401
from tests.worker_harness import workers  # noqa: F401
