"""Serves connections that speak ppmq's own JSON frames."""
