"""A parent that records an entry, and queues children for success, failure and either outcome."""

import json
import os
import sqlite3
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path


def run_cli(*arguments: str) -> str:
    return subprocess.check_output(["runtree", *arguments], text=True)


def execute_sql(sql: str, *values: str) -> None:
    with sqlite3.connect(os.environ.get("ENTRIES_DB", "entries.db")) as db:
        db.executescript(Path("schema.sql").read_text())
        db.execute(sql, values)


def record_entry() -> None:
    run_input = json.load(sys.stdin)
    # Queue the children first, so that the row never exists without its compensation.
    run_cli("queue", "confirm", "--when", "success")
    run_cli("queue", "reverse", "--when", "failure")
    run_cli("queue", "audit", "--when", "always")
    # The run id is the primary key, which makes the insert idempotent across attempts.
    sql = "INSERT OR IGNORE INTO entries (run, entry, date) VALUES (?, ?, ?)"
    execute_sql(sql, os.environ["RUNTREE_RUN_ID"], run_input["entry"], run_input["date"])
    if run_input.get("fail"):
        sys.exit(f"{run_input['entry']} was refused")


def set_state(state: str) -> None:
    execute_sql(
        "UPDATE entries SET state = ? WHERE run = ?", state, os.environ["RUNTREE_PARENT_ID"]
    )


def audit_entry() -> None:
    parent = json.loads(run_cli("show", os.environ["RUNTREE_PARENT_ID"], "--json"))
    execute_sql("UPDATE entries SET audit = ? WHERE run = ?", parent["status"], parent["id"])


HANDLERS: dict[str, Callable[..., None]] = {
    "record": record_entry,
    "mark": set_state,
    "audit": audit_entry,
}
HANDLERS[sys.argv[1]](*sys.argv[2:])
