"""Requests runs from the worker, and calls an activity's function and lifecycle hooks."""

import atexit
import contextvars
import inspect
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, NoReturn

from ._context import Context
from ._errors import HookTimeout, Permanent, Problem, build_error_result
from ._wire import SOCKET_PATH_VARIABLE, is_attempt_over, send_request

if TYPE_CHECKING:
    import asyncio

# Set by `serve`. It is an environment variable so that an activity's subprocesses inherit it.
_SERVE_CALLED_VARIABLE = "RUNTREE_PYTHON_SERVED"

_STDOUT_DESCRIPTOR = 1
_STDERR_DESCRIPTOR = 2


class _AttemptStopped(BaseException):
    """The worker sent SIGTERM: the attempt timed out, was cancelled, or is being requeued."""


def _handle_sigterm(*_: object) -> NoReturn:
    raise _AttemptStopped


@cache
def _get_event_loop() -> "asyncio.AbstractEventLoop":
    """Returns the one event loop that all hooks and runs share."""
    # Imported lazily, since it is slow to import and most activities do not need it.
    import asyncio

    return asyncio.new_event_loop()


def _resolve_awaitable(value: Any) -> Any:
    """Returns the result of `value` if it is awaitable, and otherwise `value` itself."""
    if not inspect.isawaitable(value):
        return value
    event_loop = _get_event_loop()
    if not event_loop.is_running():
        return event_loop.run_until_complete(value)
    # A suspension has interrupted the shared loop, which must not continue the run's code.
    from concurrent.futures import ThreadPoolExecutor

    run_until_complete = type(event_loop)().run_until_complete
    thread_context = contextvars.copy_context()
    return ThreadPoolExecutor().submit(thread_context.run, run_until_complete, value).result()


def _call_hook(instance: object, hook_name: str, *arguments: object) -> None:
    """Calls the method `hook_name` of `instance`, if it has one, with a SIGALRM timeout."""
    hook = getattr(instance, hook_name, None)
    if not hook:
        return
    # A value of 0 disables the timer.
    timeout_seconds = float(os.environ.get("RUNTREE_HOOK_SECONDS", "0"))

    def raise_timeout(*_: object) -> NoReturn:
        raise HookTimeout(f"{hook_name} exceeded its hook_timeout of {timeout_seconds:g}s")

    previous_handler = signal.signal(signal.SIGALRM, raise_timeout)
    signal.setitimer(signal.ITIMER_REAL, timeout_seconds)
    try:
        _resolve_awaitable(hook(*arguments))
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)


class _Instance:
    """A loaded activity: its function, or an object of its class."""

    def __init__(self, activity: Callable[..., Any]) -> None:
        self._object: object = None
        self._run_function = activity
        if inspect.isclass(activity):
            activity_object: Any = activity()
            self._object, self._run_function = activity_object, activity_object.run
        # The context for which `init` has been called, and `term` has not.
        self._open_context: Context | None = None
        _call_hook(self._object, "load")

    def execute_attempt(self, assignment: dict[str, Any]) -> dict[str, Any]:
        """Executes the run `assignment`, and returns the `next` request's fields for its result."""
        context = Context(
            id=assignment["id"],
            attempt=assignment["attempt"],
            parent_id=assignment["parent"],
            traceparent=assignment["traceparent"],
            tracestate=assignment["tracestate"],
            scheduled_at=assignment["scheduled_at"],
        )
        try:
            try:
                self._open_context = context
                _call_hook(self._object, "init", context)
                output = self._run_function(context, assignment["input"])
                return {"output": _resolve_awaitable(output)}
            finally:
                self._call_term()
        except _AttemptStopped:
            raise
        except BaseException as error:  # noqa: BLE001 - any exception is the attempt's result
            return build_error_result(error)

    def _call_term(self) -> None:
        context, self._open_context = self._open_context, None
        if context is not None:
            _call_hook(self._object, "term", context)

    def unload(self) -> None:
        _call_hook(self._object, "unload")

    def exit_for_suspension(self, *_: object) -> NoReturn:
        """Handles SIGUSR2. It raises no exception, so the run's code executes no error handler."""
        try:
            is_attempt_over.set(True)
            for call_hook in (self._call_term, self.unload):
                try:
                    call_hook()
                except BaseException:  # noqa: BLE001 - `unload` follows any failure of `term`
                    traceback.print_exc()
            sys.stderr.flush()
        finally:
            os._exit(0)


def _request_next_run(previous_result: dict[str, Any]) -> Any:
    """Reports `previous_result`, and returns the next run, or None if the program must exit."""
    # Buffered output would otherwise go to the log of the next run.
    sys.stdout.flush()
    sys.stderr.flush()
    try:
        return send_request({"verb": "next", **previous_result})
    except (Problem, RecursionError, TypeError, ValueError) as error:
        if "output" not in previous_result:
            raise
        # The output cannot be encoded or the worker rejected it, so the run fails instead.
        return _request_next_run(build_error_result(Permanent(f"the output: {error}")))


def _normalize_name(name: str) -> str:
    """Removes separators and case, so that `post-invoice` matches `PostInvoice`."""
    return re.sub(r"[\W_]", "", name).lower()


def _select_activity(activities: tuple[Callable[..., Any], ...]) -> Callable[..., Any]:
    """Returns the only one of `activities`, or the one whose name matches RUNTREE_ACTIVITY."""
    if len(activities) == 1:
        return activities[0]
    full_name = os.environ.get("RUNTREE_ACTIVITY", "")
    unqualified_name = full_name.rpartition("/")[2]
    for expected_name in (full_name, unqualified_name):
        for activity in activities:
            if _normalize_name(activity.__name__) == _normalize_name(expected_name):
                return activity
    names = ", ".join(activity.__name__ for activity in activities)
    raise SystemExit(f"this program serves {names}, and none matches the activity `{full_name}`")


@atexit.register
def _fail_if_serve_was_not_called() -> None:
    """Exits with status 1, since the run would otherwise succeed without calling the activity."""
    is_inside_activity = SOCKET_PATH_VARIABLE in os.environ
    was_serve_called = _SERVE_CALLED_VARIABLE in os.environ
    has_uncaught_exception = hasattr(sys, "last_value")
    if is_inside_activity and not was_serve_called and not has_uncaught_exception:
        print("the program ended without calling runtree.serve", file=sys.stderr, flush=True)
        os._exit(1)


def serve(*activities: Callable[..., Any]) -> None:
    """Executes runs until the worker tells the program to exit.

    An activity is a function `(cx, input)`, or a class with `run(cx, input)` and any of the hooks
    `load()`, `init(cx)`, `term(cx)` and `unload()`. Each may be async. If several `activities` are
    given, it serves the one whose name matches the configured activity: `post_invoice` or
    `PostInvoice` for `post-invoice`.
    """
    os.environ[_SERVE_CALLED_VARIABLE] = "1"
    activity = _select_activity(activities)
    # Redirect stdout to stderr, so that anything that a library prints goes to the run's log.
    sys.stdout.flush()
    os.dup2(_STDERR_DESCRIPTOR, _STDOUT_DESCRIPTOR)
    sys.stdout = sys.stderr
    signal.signal(signal.SIGTERM, _handle_sigterm)

    # A single-run process requests its run before `load`, so that an exit there fails the run.
    is_single_run = "RUNTREE_RUN_ID" in os.environ
    assignment = _request_next_run({}) if is_single_run else None
    instance = _Instance(activity)
    try:
        if assignment is None:
            signal.signal(signal.SIGUSR2, instance.exit_for_suspension)
            assignment = _request_next_run({"cleanup_pid": os.getpid()})
        while assignment is not None:
            assignment = _request_next_run(instance.execute_attempt(assignment))
    except _AttemptStopped:
        pass
    finally:
        instance.unload()
