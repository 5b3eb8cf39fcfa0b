"""`ppmq.Outbox` is in `publisher`. It puts messages in a `spool` on disk, and a `relay` sends them on."""
