"""Holds the sockets, TLS, flow control and limits that all connections share, whatever their protocol."""
