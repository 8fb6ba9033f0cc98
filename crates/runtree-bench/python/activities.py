"""The Python activities of the scaling cases. Each definition's name is its activity's name."""

import time
from typing import Any

import runtree


def add(_: runtree.Context, run_input: dict[str, Any]) -> int:
    return int(run_input["n"]) + 5


class Costly:
    """Takes 50 ms to load, and adds five to its input."""

    def load(self) -> None:
        time.sleep(0.05)

    def run(self, _: runtree.Context, number: int) -> int:
        return number + 5


def caller(cx: runtree.Context, call_count: int) -> int:
    """Calls `costly` sequentially, and returns the sum of its outputs."""
    return sum(cx.call("costly", number) for number in range(call_count))


runtree.serve(add, Costly, caller)
