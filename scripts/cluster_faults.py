"""The cluster's fault test, for as long as you like, with the faults in random order and at random moments.

.venv/bin/python -m scripts.cluster_faults [MINUTES [STORE [SEED]]]

Each fault comes once before any comes again, and the shortest run has them all.
"""

import random
import sys
import time

from tests.cluster.fault_run import FaultRun, fault_run


def main(minutes="10", store="postgresql", seed=None):
    seed = seed or str(random.randrange(1 << 32))
    print(f"seed {seed}", flush=True)
    chance, end_s = random.Random(seed), time.monotonic() + 60 * float(minutes)
    faults, count = [*FaultRun.FAULTS, FaultRun.stop_the_leader], 0
    with fault_run(store) as run:
        while count < len(faults) or time.monotonic() < end_s:
            if not count % len(faults):
                chance.shuffle(faults)
            time.sleep(chance.uniform(0, 2))
            fault, start_s = faults[count % len(faults)], time.monotonic()
            fault(run)
            run.goes_on()
            count += 1
            name = fault.__name__.replace("_", " ")
            print(f"{name}: over in {time.monotonic() - start_s:.1f} s", flush=True)
    print(f"{count:,} faults. Every check held for {run.load.summary()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
