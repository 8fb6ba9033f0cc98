"""The Python activities of the tests. `Deployment.write_config` defines them in runtree.toml."""

# Output that precedes the import of runtree must not corrupt a run's result.
print("a stray line, before the import", flush=True)

import asyncio
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import runtree

# Must equal EVENT_LOG_NAME in harness.py.
EVENT_LOG_NAME = "ledger"
POLL_INTERVAL_SECONDS = 0.01
PAGE_SIZE = 7
ITEM_COUNT = 21


def record_event(event):
    """Appends `event` to the file that `Deployment.read_event_log` reads."""
    with open(EVENT_LOG_NAME, "a") as event_log:
        event_log.write(f"{event}\n")


def wait_for_barrier(name):
    """Blocks until the test calls `Deployment.release_barrier(name)`."""
    while not os.path.exists(name):
        time.sleep(POLL_INTERVAL_SECONDS)


def raise_error(error):
    """Lets an expression raise `error`."""
    raise error


def do(cx, expression):
    """Evaluates the run's input as a Python expression, which can use `cx` and this module."""
    names = {
        "cx": cx,
        "os": os,
        "sys": sys,
        "signal": signal,
        "ThreadPoolExecutor": ThreadPoolExecutor,
    }
    return eval(expression, globals() | names)


async def async_echo(_, value):
    await asyncio.sleep(0)
    return value


class LifecycleHooks:
    """Like `do`, but also records each hook call as an event.

    The file fail-HOOK makes that hook raise, and the file hang-HOOK makes it block.
    """

    def run_hook(self, name):
        record_event(name)
        if os.path.exists(f"fail-{name}"):
            raise RuntimeError(f"injected failure in {name}")
        while os.path.exists(f"hang-{name}"):
            time.sleep(POLL_INTERVAL_SECONDS)

    def load(self):
        self.run_hook("load")

    def init(self, _):
        self.run_hook("init")

    def run(self, cx, expression):
        return do(cx, expression)

    def term(self, _):
        self.run_hook("term")

    def unload(self):
        self.run_hook("unload")


def before(cx, flow):
    """A flow's `before` hook. Evaluates the option "before", which can use `cx` and `flow`."""
    record_event("before")
    return eval(flow["options"].get("before", "None"))


def after(_, flow):
    """A flow's `after` hook. Returns its input."""
    record_event("after")
    return flow


def paged_source(_, flow):
    """A flow's `source`. Returns ITEM_COUNT inputs for `do`, in pages of PAGE_SIZE."""
    record_event("page")
    start = flow["cursor"] or 0
    end = start + PAGE_SIZE
    items = [f"record_event({index})" for index in range(start, end)]
    return {"items": items, "next": end if end < ITEM_COUNT else None}


runtree.serve(do, async_echo, LifecycleHooks, before, after, paged_source)
