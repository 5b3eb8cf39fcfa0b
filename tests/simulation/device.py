"""An MQTT client with a lasting session, which must get each message of the whole topic exactly once."""

from ppmq.engine.log.batch import MqttOrigin, PublishOptions, make_batch
from ppmq.engine.mqtt_sessions.session import FOREVER_S, SessionEntry, Subscription
from ppmq.protocol.frames import Message
from tests.simulation.invariants import WHOLE, Unit, token_of

_USER = "$anonymous"


class Device:
    window = 20

    def __init__(self, simulator):
        self._simulator, self._checker = simulator, simulator.checker
        self._session = None
        self._inbox = []  # what the engine has sent, and will flush after its commit
        self._answers = []
        self._unreleased = set()  # packet ids
        self.tokens = set()
        simulator.on_recovery.append(self._lose_connection)
        self.connect()
        simulator.engine.state.sessions.subscribe(self._session, f"{WHOLE}/#", Subscription(2), replay=False)
        simulator.settle()

    def connect(self):
        entry = SessionEntry(_USER, FOREVER_S)
        self._session, _ = self._simulator.engine.state.sessions.attach("device", entry, False, self)

    def act(self):
        sessions, chance = self._simulator.engine.state.sessions, self._simulator.random.random()
        if self._session is None:
            self.connect()
        elif chance < 0.05:
            sessions.detach(self._session)
            self._lose_connection()
        elif chance < 0.3:
            message = Message(payload=f"<{self._checker.new_token(Unit(WHOLE))}>")
            options = PublishOptions(mqtt=MqttOrigin(_USER, "device", 2))
            sessions.ingress.publish(WHOLE, make_batch([message], options))
        else:
            self.answer()

    def answer(self):
        """Returns whether there was anything to answer."""
        sessions, answers, self._answers = self._simulator.engine.state.sessions, self._answers, []
        for packet_id, released in answers:
            if released:
                sessions.complete(self._session, packet_id)
            elif sessions.receive(self._session, packet_id):
                self.release(packet_id)
        if answers:
            sessions.router.wake(self._session)
        return bool(answers)

    def _lose_connection(self):
        self._session, self._inbox, self._answers = None, [], []

    # Its outlet

    def has_room(self):
        return True

    def deliver(self, copies, qos, packet_ids, again):
        assert qos == 2
        self._inbox += zip(packet_ids, (token_of({"Payload": copy.payload}) for copy in copies), strict=True)
        return []

    def release(self, packet_id):
        self._inbox.append((packet_id, None))

    def flush(self):
        inbox, self._inbox = self._inbox, []
        for packet_id, token in inbox:
            if token is None:
                self._unreleased.discard(packet_id)
            elif packet_id not in self._unreleased:
                assert token in self._simulator.disk.tokens, f"message {token} went out before it was durable"
                assert token not in self.tokens, f"message {token} came twice at QoS 2"
                self._unreleased.add(packet_id)
                self.tokens.add(token)
                self._simulator.events["packets"] += 1
            self._answers.append((packet_id, token is None))
