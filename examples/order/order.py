"""An order that is approved, charged, and refunded if it then fails or is cancelled."""

import os
import sqlite3
import time
from contextlib import closing
from typing import Any

import runtree


def update_payments(sql: str, *values: object) -> int:
    """Simulates a payment service. Returns the number of payments that `sql` changed."""
    with closing(sqlite3.connect(os.environ.get("BANK_DB", "bank.db"))) as db, db:
        db.execute("CREATE TABLE IF NOT EXISTS payments (id PRIMARY KEY, cents, state)")
        return db.execute(sql, values).rowcount


def order(cx: runtree.Context, details: dict[str, Any]) -> str:
    if not cx.call("approve", details):
        return "declined"
    # Queue the refund first, so that a crash or a cancellation cannot leave a charge without one.
    cx.queue("refund", when="failure")
    # With a key, a later attempt gets this child even if a deploy has changed its input.
    cx.call("charge", details["cents"], key="charge", share_params=True)
    cx.call("ship", details, share_params=True)
    return "shipped"


def charge(cx: runtree.Context, cents: int) -> None:
    # The order's run id is the idempotency key, so another attempt does not charge twice.
    update_payments("INSERT OR IGNORE INTO payments VALUES (?, ?, 'charged')", cx.parent_id, cents)
    cx.set_param("receipt", f"paid {cents} cents")


def ship(cx: runtree.Context, details: dict[str, Any]) -> None:
    print("on the label:", cx.param("receipt"))
    time.sleep(details.get("seconds", 0))
    if details.get("sold_out"):
        raise runtree.Permanent("it is sold out")


def refund(cx: runtree.Context, _: None) -> None:
    # The charge may not have started, or may be in progress on a stalled worker. The 'void' row
    # makes its insert a no-op.
    sql = "INSERT INTO payments VALUES (?, 0, 'void') ON CONFLICT DO UPDATE SET state = 'refunded'"
    update_payments(f"{sql} WHERE state = 'charged'", cx.parent_id)


runtree.serve(order, charge, ship, refund)
