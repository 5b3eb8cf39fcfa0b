"""What every other layer builds on: the layout of keys, the write batch, timers and clients."""
