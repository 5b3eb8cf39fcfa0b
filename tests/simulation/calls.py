"""A client that makes, awaits and cancels calls. A call ends once, as its worker or its caller said."""

from collections import Counter, defaultdict
from functools import partial

from ppmq.protocol.errors import Code, Refused
from tests.simulation.config import CALLS, LOSSY_CALLS
from tests.simulation.invariants import Unit

_OPEN = ("queued", "running")


class Caller:
    def __init__(self, workload):
        self._workload, self._simulator, self._random = workload, workload.simulator, workload.random
        self._confirmed = {}  # By id, these are the topics of the calls whose publish was confirmed.
        self._cancelled = set()  # A CANCEL was sent for these.
        self._offered = defaultdict(list)  # By id, these are the results that workers have sent.
        self._acked = {}  # By id, this is the result whose ack was confirmed.
        self._outcomes = {}  # By id, these are the state and the result with which it was seen to end.
        self._max_attempts = {}  # These are by id.
        self._failed = {}  # By id, this is the detail of the confirmed nack of its last attempt.
        self._reported = defaultdict(list)  # By id, these are the texts that workers have sent as progress.
        self._has_progress = set()  # The progress of these was confirmed.
        self._peer, self._awaited = None, set()

    def act(self):
        chance = self._random.random()
        if chance < 0.45 or not self._confirmed:
            self._publish(self._random.choice([CALLS, LOSSY_CALLS]))
            return
        call = self._random.choice(list(self._confirmed)[-4:])
        if chance < 0.75:
            self._wait(call)
        elif chance < 0.88:
            self._workload.call(partial(self._note, call), **self._frame("CALL", call))
        elif chance < 0.97:
            self._cancelled.add(call)
            self._workload.call(partial(self._note_cancel, call), **self._frame("CANCEL", call))
        else:
            self._workload.call(command="PURGE", topic=LOSSY_CALLS, subscriber="a", limit=2)

    def is_waiting(self):
        return bool(self._awaited) and self._peer.is_open()

    def end(self):
        """Call this once the workers have acked all that they could get."""
        frames, done = [self._frame("CALL", call) for call in self._confirmed], Counter()
        *replies, stats = self._simulator.ask_all([*frames, {"command": "STATS"}])
        for (call, topic), reply in zip(self._confirmed.items(), replies, strict=True):
            self._note(call, reply)
            assert call in self._outcomes, f"call {call} never ended"
            if call in self._has_progress:
                assert reply.get("progress") in self._reported[call], f"call {call} has lost its progress"
            self._simulator.events[f"calls {reply['state']}"] += 1
            done[topic] += reply["state"] == "done"
        for topic in (CALLS, LOSSY_CALLS):
            acked = stats["topics"][topic]["subscribers"]["a"]["acked"]
            assert acked == done[topic], "an ack and its result have parted"

    def check_forgotten(self):
        """Call this long after the end. Only a dead letter may then keep its call."""

        def answered(reply):
            assert getattr(reply, "code", None) == Code.UNKNOWN_CALL, f"a result was kept too long: {reply}"

        peer = self._simulator.connect()
        for call in [call for call, (state, _) in self._outcomes.items() if state == "done"]:
            peer.tell(answered, **self._frame("CALL", call))
        self._simulator.until(lambda: not peer.waiting, "the calls' states")

    # The workers call these.

    def delivered(self, call):
        assert call not in self._outcomes, f"call {call} was delivered after its end"
        assert call not in self._acked, f"call {call} came again after a confirmed ack"
        assert call not in self._failed, f"call {call} came again after its last attempt"

    def new_result(self, call):
        self._offered[call].append(result := f"{call}.{len(self._offered[call])}")
        return result

    def acked(self, results):
        self._acked |= results

    def nacked(self, call, attempt, detail):
        if attempt >= self._max_attempts[call]:
            self._failed[call] = detail

    def new_progress(self, call):
        self._reported[call].append(text := f"step {len(self._reported[call])}")
        return text

    def progressed(self, call):
        self._simulator.events["progress reports"] += 1
        self._has_progress.add(call)

    def _frame(self, command, call):
        return {"command": command, "topic": self._confirmed[call], "call": call}

    def _publish(self, topic):
        def answered(reply):
            if isinstance(reply, Refused):
                unit.may_appear = False
            else:
                self._workload.checker.placed(token, reply["offsets"][0])
                self._confirmed[str(token)] = topic

        token = self._workload.checker.new_token(unit := Unit(topic))
        message = {"Payload": f"<{token}>", "Call": str(token), "MaxAttempts": self._random.choice([1, 3])}
        self._max_attempts[str(token)] = message["MaxAttempts"]
        message |= self._random.choice([{}, {"Key": "k"}, {"Key": "k"}, {"Delay": "1s"}, {"OrderKey": "g"}])
        self._workload.insist(answered, topic=topic, messages=[message])

    def _wait(self, call):
        def answered(reply):
            self._note(call, reply)
            if reply and reply["state"] in _OPEN:
                awaited.add(call)

        def hear(notice):
            assert notice["state"] not in _OPEN, notice
            self._simulator.events["notices"] += 1
            self._note(notice["call"], notice)
            awaited.discard(notice["call"])

        is_new = not (self._peer and self._peer.is_open())
        self._awaited = awaited = set() if is_new else self._awaited
        if is_new:
            self._peer = self._simulator.connect(hear)
        self._peer.tell(answered, wait=True, **self._frame("CALL", call))

    def _note_cancel(self, call, reply):
        if reply and reply["state"] != "done":  # This reply has no result.
            assert reply["state"] not in _OPEN, f"call {call} goes on after it was cancelled"
            assert self._outcomes.setdefault(call, (reply["state"], None))[0] == reply["state"]

    def _note(self, call, reply):
        if reply is None:
            return
        assert isinstance(reply, dict), f"call {call} is lost: {reply}"
        state, result = outcome = reply["state"], reply.get("result")
        assert self._outcomes.get(call, outcome) == outcome, (
            f"call {call} changed after its end, to {outcome}"
        )
        if state == "cancelled":
            assert call in self._cancelled or self._confirmed[call] == LOSSY_CALLS, f"call {call} vanished"
        elif call in self._acked:
            assert outcome == ("done", self._acked[call]), f"call {call} was acked, and is {outcome}"
        elif call in self._failed and state not in _OPEN:
            assert (state, reply.get("detail")) == ("failed", self._failed[call]), f"call {call} is {reply}"
        elif state == "done":
            assert result in self._offered[call], f"no worker gave call {call} the result {result}"
        if state not in _OPEN:
            self._outcomes[call] = outcome
