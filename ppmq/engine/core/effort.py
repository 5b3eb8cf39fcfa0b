"""The cost of work, by which a turn is bounded.

A unit is about a microsecond on a small machine. Effort is counted and not timed, so that the engine does the
same whatever the load of its host, and a seed replays the same run.
"""

TURN = 25_000  # Each phase of a turn may spend about this much: frames, timers, background work, deliveries.
SLICE = 2_500  # A slice of long work is charged at least this, and an idle turn does one.
DURING_SYNC = 500  # Work of this cost is worth a thread's hand-over, so that it is done while the disk syncs.
REDO = 2 * TURN  # Once a start would have to redo this much of publishes, a commit stores their outcome.

QUEUE_PAGE = 30  # This is for changing a page of plain messages in one queue, and saving that.
ORDERED_MESSAGE = 1  # This is for sorting a message into its lane by priority or route.
KEYED_MESSAGE = 8  # This is for a message that goes through a dedupe index.
GROUPED_MESSAGE = 15  # This is for linking a message into its group's chain, or out of its middle.
TIMED_MESSAGE = 30  # This is for storing or changing a message's metadata and timer.
DELIVERY = 50

BYTES_A_UNIT = 1000  # Reading or sending this many bytes costs one unit.
KEY_BYTES_A_UNIT = 16  # Storing this much of long keys costs one unit, since compactions often rewrite them.
USUAL_KEY_BYTES = 64  # KEYED_MESSAGE pays for a key of this length.
