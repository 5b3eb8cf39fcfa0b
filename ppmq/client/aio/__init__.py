"""The asyncio client runs the core on an event loop. Programs import it as `ppmq.aio`."""
