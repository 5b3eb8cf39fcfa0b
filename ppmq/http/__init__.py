"""Serves the Http listener: frames on WebSocket, and pages for monitors. It needs the extra `http`."""
