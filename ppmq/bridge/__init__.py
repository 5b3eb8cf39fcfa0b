"""Runs bridges to other MQTT brokers. It is a client of the daemon, and needs the extra `bridge`."""
