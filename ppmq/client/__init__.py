"""This package is the Python client. The modules at its top hold the values that all of its parts share.

`core` has the protocol's logic and touches no socket. `sync` drives it with a thread, and `aio` with an event
loop. `worker` runs a function for each message, and `tasks` builds calls with results on that. `outbox`
publishes by way of a folder.
"""
