"""Connections that speak ppmq's own JSON frames."""
