"""Exchanges JSON Lines with the worker on its Unix socket."""

import dataclasses
import io
import json
import os
import socket
import threading
import time
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NoReturn

from ._errors import Problem

# The environment variable that holds the path of the worker's socket.
SOCKET_PATH_VARIABLE = "RUNTREE_CONTEXT"

# How long the error for a lost connection is delayed. If the worker has died, its watchdog kills
# the program during that time, before an `except` clause can act on a run that will be recovered.
_CONNECTION_ERROR_DELAY_SECONDS = 2

# True in the hooks that are called for a suspension, to which the worker would never respond.
is_attempt_over = ContextVar("is_attempt_over", default=False)


def _convert_dataclass(value: object) -> object:
    """The JSON encoder's fallback for a `value` whose type it does not support."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")


_JSON_ENCODER = json.JSONEncoder(allow_nan=False, separators=(",", ":"), default=_convert_dataclass)

# Each thread has its own connection, so that requests can overlap. A forked child must not share
# its parent's connection.
_thread_local = threading.local()
os.register_at_fork(after_in_child=lambda: vars(_thread_local).clear())


def _connect() -> io.BufferedRWPair:
    socket_path = os.environ.get(SOCKET_PATH_VARIABLE)
    if not socket_path:
        raise SystemExit(
            f"{SOCKET_PATH_VARIABLE} is not set. This program is an activity: "
            "add it to runtree.toml, and start it with `runtree run`"
        )
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(socket_path)
        return connection.makefile("rwb")


def _raise_connection_error() -> NoReturn:
    time.sleep(_CONNECTION_ERROR_DELAY_SECONDS)
    raise Problem("fenced", "the worker has closed the connection")


class Connection:
    """This thread's connection, or a new one if that is in use. End with `release` or `close`."""

    def __init__(self) -> None:
        if is_attempt_over.get():
            raise Problem("fenced", "this attempt is over")
        try:
            self._stream = vars(_thread_local).pop("stream", None) or _connect()
        except ConnectionError:
            _raise_connection_error()

    def exchange_lines(self, request: dict[str, Any]) -> dict[str, Any]:
        """Sends `request`, and returns its response."""
        request_line = (_JSON_ENCODER.encode(request) + "\n").encode()
        response_line = b""
        with suppress(ConnectionError):
            self._stream.write(request_line)
            self._stream.flush()
            response_line = self._stream.readline()
        if not response_line:
            _raise_connection_error()
        return dict(json.loads(response_line))

    def release(self) -> None:
        """Keeps the connection for this thread's next request. No response may be outstanding."""
        _thread_local.stream = self._stream

    def close(self) -> None:
        with suppress(OSError):
            self._stream.close()


def get_response_value(response: dict[str, Any]) -> Any:
    """Returns the `ok` value of `response`, or raises its error as `Problem`."""
    if "error" in response:
        raise Problem(**response["error"])
    return response["ok"]


def send_request(request: dict[str, Any]) -> Any:
    """Sends `request`, and returns the response's `ok` value or raises its error as `Problem`."""
    connection = Connection()
    response = connection.exchange_lines(request)
    # An interrupted request does not reach this line, so it cannot leave its response for the next.
    connection.release()
    return get_response_value(response)
