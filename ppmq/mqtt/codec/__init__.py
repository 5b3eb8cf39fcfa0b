"""Turns bytes into MQTT packets and back. It knows nothing of the engine."""
