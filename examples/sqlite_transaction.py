"""An order is in SQLite if and only if its message is in ppmq, wherever this program is killed.

ppmq serve &
python examples/sqlite_transaction.py shop.db "a blue kettle"
ppmq sub orders --as reader --count 1
"""

import sqlite3
import sys
from contextlib import closing

import ppmq

SCHEMA = """
    CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, item TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS outcomes (id TEXT PRIMARY KEY, committed INTEGER NOT NULL);
"""
GROUP = "shop"  # all processes that share the database


class Shop:
    def __init__(self, mq: ppmq.Client, path: str) -> None:
        self.mq = mq
        self.path = path
        with closing(self.open()) as db:
            db.executescript(SCHEMA)
        mq.answer_checks(self.went_through, group=GROUP)  # also about what an earlier run left undecided

    def open(self) -> sqlite3.Connection:
        return sqlite3.connect(self.path)

    def order(self, item: str) -> None:
        # The blocks end from the right: the database commits, and then ppmq does.
        with closing(self.open()) as db, self.mq.transaction(check=self.went_through, group=GROUP) as tx, db:
            db.execute("INSERT INTO outcomes VALUES (?, 1)", (tx.id,))
            db.execute("INSERT INTO orders (item) VALUES (?)", (item,))
            tx.publish("orders", item)

    def went_through(self, transaction: str) -> bool:
        """A missing row is no answer, for a slow producer may yet commit. Writing a no makes that fail."""
        with closing(self.open()) as db, db:
            db.execute("INSERT OR IGNORE INTO outcomes VALUES (?, 0)", (transaction,))
            (committed,) = db.execute(
                "SELECT committed FROM outcomes WHERE id = ?", (transaction,)
            ).fetchone()
        return bool(committed)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(f"usage: {sys.argv[0]} DATABASE [ITEM...]")
    path, *items = sys.argv[1:]
    with ppmq.connect() as mq:
        shop = Shop(mq, path)
        for item in items:
            shop.order(item)
