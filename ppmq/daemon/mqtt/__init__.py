"""Serves connections that speak MQTT. The protocol itself is in `ppmq.mqtt`."""
