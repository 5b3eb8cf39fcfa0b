"""The asyncio client has the methods of `ppmq.Client`, as coroutines. That class describes each of them."""

from ppmq.client.aio.client import Client, Queue, Transaction, connect
from ppmq.client.aio.streams import Message, Stream, Subscription

__all__ = ["Client", "Message", "Queue", "Stream", "Subscription", "Transaction", "connect"]
