"""Implements MQTT 5 and 3.1.1, from packets to calls of the engine. It knows nothing of sockets."""
