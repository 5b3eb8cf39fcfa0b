"""The client's logic lives here and does no I/O, so the blocking and the asyncio client share all of it.

A `channel` matches requests with replies across reconnects. `commands` and `batches` send requests on it.
The `server_streams` (`deliveries`, `history`, `watching` and `transactions`) take what the daemon pushes.
"""
