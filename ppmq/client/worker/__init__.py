"""A worker runs a function for each message.

Programs use the `decorator`. The `supervisor` follows each message from one of the `sources`, through its
`attempts` in a `pool` of `child` processes, to its ack. `runner` is the child's side. Only children run the
handler, so nothing that it does can keep the supervisor from extending deadlines or from stopping it.
"""
