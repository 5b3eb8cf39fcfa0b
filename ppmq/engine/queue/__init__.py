"""A subscriber's queue: what it stores, what it has in flight, and how it fills deliveries."""
