"""An MQTT client with a lasting session. It gets each message once, unless that was published at QoS 0."""

from ppmq.engine.log.batch import MqttOrigin, PublishOptions, make_batch
from ppmq.engine.mqtt_sessions.session import FOREVER_S, SessionEntry, Subscription
from ppmq.protocol.frames import Message
from tests.simulation.config import WHOLE
from tests.simulation.invariants import Unit, token_of

_USER = "$anonymous"
_UNDECLARED = "undeclared"  # No topic takes this name, so only the session stores its messages.


class Device:
    """It is a source of work for the engine loop, and speaks to its session without packets."""

    window = 20

    def __init__(self, workload):
        self._simulator, self._checker = workload.simulator, workload.checker
        self._session = None
        self._inbox = []  # The engine has sent these, and will flush them after its commit.
        self._answers = []
        self._unreleased = set()  # These are packet ids.
        self._tokens = set()  # It has received these.
        self._at_qos0 = set()  # It has published these, which may be lost.
        self._unconfirmed = []  # It has published these units at QoS 2 since the last commit.
        self._plans = []  # Each of these is given the engine's sessions in the next turn.
        self._simulator.on_lost_engine.append(self._lose_engine)
        self._plan(self._subscribe)
        self._simulator.settle()

    def act(self):
        chance = self._simulator.random.random()
        self._plan(self._leave if chance < 0.05 else self._publish if chance < 0.4 else self._answer)

    def end(self):
        """Call this once subscriber `a` has had every message."""
        simulator = self._simulator
        while not self._session or self._answers:
            self._plan(self._answer)
            simulator.settle()
        owed, unsure = self._checker.received[WHOLE, "a"] - self._at_qos0, self._at_qos0.copy()
        for unit in self._checker.units:
            if unit.topic == _UNDECLARED:
                (owed if unit.must_appear else unsure).update(unit.tokens)
        assert self._tokens <= owed | unsure, "the device got a message that its topic does not have"
        missed, perhaps = len(owed - self._tokens), len(unsure - self._tokens)
        dropped = simulator.ask(command="STATS", topic=WHOLE)["mqtt"]["dropped"]
        simulator.events["session drops"] += dropped
        assert missed <= dropped <= missed + perhaps, "the device's messages are unaccounted for"

    def _plan(self, action):
        self._plans.append(action)
        self._simulator.engine_loop.activate(self)

    def _subscribe(self, sessions):
        for name in (f"{WHOLE}/#", _UNDECLARED):
            sessions.subscribe(self._session, name, Subscription(2), replay=False)

    def _leave(self, sessions):
        sessions.detach(self._session)
        self._lose_connection()

    def _publish(self, sessions):
        random = self._simulator.random
        unit, qos = Unit(random.choice([WHOLE, _UNDECLARED])), random.choice([0, 2])
        token = self._checker.new_token(unit)
        self._unconfirmed.append(unit) if qos else self._at_qos0.add(token)
        topic, route_key = sessions.ingress.resolve(unit.topic)
        message = Message(payload=f"<{token}>", route_key=route_key)
        options = PublishOptions(mqtt=MqttOrigin(_USER, "device", qos))
        sessions.ingress.publish(topic, make_batch([message], options))

    def _answer(self, sessions):
        answers, self._answers = self._answers, []
        for packet_id, released in answers:
            if released:
                sessions.complete(self._session, packet_id)
            elif sessions.receive(self._session, packet_id):
                self.release(packet_id)
        if answers:
            sessions.router.wake(self._session)

    def _lose_engine(self):
        self._unconfirmed.clear()
        self._lose_connection()

    def _lose_connection(self):
        self._session, self._inbox, self._answers, self._plans = None, [], [], []

    # The engine loop calls these.

    def work(self, engine):
        plans, self._plans = self._plans, []
        for action in plans if engine else ():
            sessions = engine.state.sessions
            if self._session is None:
                self._session, _ = sessions.attach("device", SessionEntry(_USER, FOREVER_S), False, self)
            action(sessions)
        return 0

    def backlog_bytes(self):
        return 0

    def poll_socket(self):
        return False

    def after_commit(self):
        while self._unconfirmed:
            self._checker.confirmed(self._unconfirmed.pop())

    # Its session calls these.

    def has_room(self):
        return True

    def deliver(self, copies, qos, packet_ids, again):
        tokens = [token_of({"Payload": copy.payload}) for copy in copies]
        assert all(qos == (0 if token in self._at_qos0 else 2) for token in tokens)
        self._inbox += zip(packet_ids if qos else [None] * len(tokens), tokens, strict=True)
        return []

    def release(self, packet_id):
        self._inbox.append((packet_id, None))

    def flush(self):
        inbox, self._inbox = self._inbox, []
        for packet_id, token in inbox:
            if packet_id is None:
                assert token not in self._tokens, f"message {token} came twice at QoS 0"
                self._tokens.add(token)
                self._simulator.events["packets at QoS 0"] += 1
                continue
            if token is None:
                self._unreleased.discard(packet_id)
            elif packet_id not in self._unreleased:
                assert token in self._simulator.disk.tokens, f"message {token} went out before it was durable"
                assert token not in self._tokens, f"message {token} came twice at QoS 2"
                self._unreleased.add(packet_id)
                self._tokens.add(token)
                self._simulator.events["packets"] += 1
            self._answers.append((packet_id, token is None))
