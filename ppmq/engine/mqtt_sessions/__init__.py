"""MQTT sessions, whose queues all refer to one log. They are loaded only if a listener speaks MQTT."""
