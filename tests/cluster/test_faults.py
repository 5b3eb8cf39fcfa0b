from tests.cluster.fault_run import fault_run


def test_no_fault_loses_a_confirmed_message_gives_an_offset_twice_or_doubles_a_publish():
    with fault_run() as run:
        for fault in run.FAULTS:
            fault(run)
            run.goes_on()
