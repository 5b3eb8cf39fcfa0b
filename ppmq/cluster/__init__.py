"""Runs several nodes on one store. etcd elects the one that runs the engine, and the others relay to it."""
