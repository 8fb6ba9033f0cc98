"""The operations that an activity can perform during a run."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from ._errors import Problem, WaitTimeout
from ._step import current_step_name, execute_async_step, execute_step
from ._wire import send_request

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _format_duration(duration: str | timedelta | None) -> str | None:
    """Converts a `timedelta` to the worker's syntax. A negative one becomes 0."""
    if isinstance(duration, timedelta):
        return f"{max(duration // timedelta(microseconds=1), 0)}us"
    return duration


class Options(TypedDict, total=False):
    """The options of a new run. Durations are strings, such as `"30s"`."""

    key: str
    delay: str
    timeout: str
    priority: Literal["normal", "high"]
    scope: str
    detached: bool
    share_params: bool


@dataclass(frozen=True)
class Outcome:
    """The result of a run. If it failed, `error` has the keys `kind` and `message`."""

    status: Literal["succeeded", "failed", "cancelled", "skipped"]
    output: Any
    error: dict[str, str] | None


def _convert_outcome(outcome: dict[str, Any]) -> Outcome:
    return Outcome(outcome["status"], outcome["output"], outcome["error"])


@dataclass(frozen=True)
class Context:
    """An activity's handle on its run. A rejected request raises `Problem`."""

    id: str
    attempt: int
    parent_id: str | None
    traceparent: str
    tracestate: str | None
    scheduled_at: str | None

    def _send_request(self, operation: str, **fields: object) -> Any:
        request = {"verb": operation, "run": self.id, **fields}
        if step_name := current_step_name.get():
            request["step"] = step_name
        return send_request(request)

    def _send_wait(self, operation: str, timeout: str | timedelta | None, **fields: object) -> Any:
        try:
            return self._send_request(operation, timeout=_format_duration(timeout), **fields)
        except Problem as error:
            # A wait outlasts any outage of the servers, so this code means only a timeout.
            if error.code == "unreachable":
                raise WaitTimeout(error.code, str(error)) from None
            raise

    def start(self, activity: str, input: object = None, **options: Unpack[Options]) -> str:
        """Starts a child that runs concurrently with this run, and returns its id."""
        return str(self._send_request("start", activity=activity, input=input, **options))

    def start_all(
        self, activity: str, inputs: Iterable[object], **options: Unpack[Options]
    ) -> list[str]:
        """Starts a child for each of `inputs` in one request, and returns their ids."""
        return list(self._send_request("start", activity=activity, inputs=list(inputs), **options))

    def call(self, activity: str, input: object = None, **options: Unpack[Options]) -> Any:
        """Runs a child and returns its output. Raises `Problem` if the child does not succeed."""
        return self._send_request("call", activity=activity, input=input, **options)

    def call_all(
        self, activity: str, inputs: Iterable[object], **options: Unpack[Options]
    ) -> list[Any]:
        """Calls a child for each of `inputs` in parallel. The first failure cancels the rest."""
        return list(self._send_request("call", activity=activity, inputs=list(inputs), **options))

    def queue(
        self,
        activity: str,
        input: object = None,
        when: Literal["success", "failure", "always"] = "success",
        after: str | None = None,
        **options: Unpack[Options],
    ) -> str:
        """Queues a child to run after this run, or the run `after`, has ended. Returns its id."""
        fields = {"activity": activity, "input": input, "when": when, "after": after}
        return str(self._send_request("queue", **fields, **options))

    def wait(self, id: str, timeout: str | timedelta | None = None) -> Outcome:
        """Waits for the run `id` to end, without holding a slot. A failed run does not raise.

        When `timeout` (such as "30s") expires, it raises `WaitTimeout`. A later attempt keeps the
        first one's deadline.
        """
        return self.wait_all([id], timeout)[0]

    def wait_all(self, ids: Iterable[str], timeout: str | timedelta | None = None) -> list[Outcome]:
        """Waits for all of `ids`, as `wait` does, and returns their outcomes in the same order."""
        outcomes = self._send_wait("wait", timeout, ids=list(ids), outcomes=True)
        return [_convert_outcome(outcome) for outcome in outcomes]

    def wait_any(
        self, ids: Iterable[str], timeout: str | timedelta | None = None
    ) -> tuple[str, Outcome]:
        """Waits for the first of `ids` to end, as `wait` does, and returns its id and its outcome.

        The other runs continue. A later attempt gets the same run.
        """
        outcome = self._send_wait("wait_any", timeout, ids=list(ids))
        return outcome["id"], _convert_outcome(outcome)

    def step(self, name: str, function: Callable[[], Any]) -> Any:
        """Calls `function` once, and returns its result as decoded from JSON once that is durable.

        A later attempt gets the result without the call. If `function` raises, this and later
        attempts raise `StepFailed`. Inside `function`, only logs, progress and reads are allowed.
        If it is defined with `async def`, await the return value.
        """
        if inspect.iscoroutinefunction(function):
            return execute_async_step(self.id, name, function)
        return execute_step(self.id, name, function)

    def sleep(self, duration: str | timedelta) -> None:
        """Waits for `duration` without a slot. A later attempt waits only for the remainder."""
        self._send_request("sleep", duration=_format_duration(duration))

    def sleep_until(self, deadline: str | datetime) -> None:
        """Like `sleep`, until `deadline`: an RFC 3339 string, or a datetime with a time zone."""
        if isinstance(deadline, datetime):
            if deadline.utcoffset() is None:
                raise Problem("invalid_input", f"deadline must have a time zone, got {deadline}")
            deadline = deadline.isoformat()
        self._send_request("sleep", until=deadline)

    def wait_for_signal(self, name: str, timeout: str | timedelta | None = None) -> Any:
        """Consumes the oldest signal `name` and returns its value, waiting until there is one.

        When `timeout` expires, it raises `WaitTimeout`. A later attempt gets the same result.
        """
        return self._send_wait("wait_for_signal", timeout, name=name)

    def send_signal(self, id: str, name: str, value: object = None, key: str | None = None) -> None:
        """Sends the signal `name` to the run `id`. A later attempt does not send it again.

        A run receives one signal for each `name` and idempotency `key`.
        """
        self._send_request("send_signal", ids=[id], name=name, input=value, key=key)

    def send_signal_by_key(
        self, activity: str, run_key: str, name: str, value: object = None, key: str | None = None
    ) -> None:
        """Like `send_signal`, to the root of `activity` with `run_key`, which need not exist yet."""
        self._send_request(
            "send_signal", activity=activity, run_key=run_key, name=name, input=value, key=key
        )

    def retry(self, id: str, mode: Literal["keep_results", "from_start"] | None = None) -> str:
        """Retries the ended run `id`, reusing what succeeded, and returns the new run's id."""
        return str(self._send_request("retry", ids=[id], mode=mode))

    def resume(
        self, id: str, decision: Literal["match_by_order", "start_new"] | None = None
    ) -> None:
        """Resumes the run `id`, which a replay mismatch has blocked."""
        self._send_request("resume", ids=[id], decision=decision)

    def show(self, id: str) -> dict[str, Any]:
        """Returns a run's record. A queued child can read its parent's with `show(parent_id)`."""
        return dict(self._send_request("show", ids=[id])[0])

    def cancel(self, id: str) -> None:
        """Cancels a run and its started and called descendants."""
        self._send_request("cancel", ids=[id])

    def push(self, inbox: str, item: object, key: str | None = None) -> str:
        """Pushes `item` to `inbox`, and returns its id. A later attempt does not push it again."""
        return str(self._send_request("push", inbox=inbox, input=item, key=key)["id"])

    def push_all(self, inbox: str, items: Iterable[object], key: str | None = None) -> list[str]:
        """Pushes each of `items` in one request, as `push` does, and returns their ids."""
        results = self._send_request("push", inbox=inbox, inputs=list(items), key=key)
        return [result["id"] for result in results]

    def param(self, key: str) -> Any:
        """Returns the current value of the parameter `key`, or None if it is not set."""
        return self._send_request("get_param", key=key)

    def set_param(self, key: str, value: object) -> None:
        """Sets the parameter `key` durably. A `value` of None removes it."""
        self._send_request("set_param", key=key, value=value)

    def flow(self) -> dict[str, Any]:
        """Returns the record of the enclosing flow run, which has `progress` and `options`."""
        return dict(self._send_request("flow"))

    def progress(self, done: int, total: int) -> None:
        """Reports that `done` of `total` units of work are complete."""
        self._send_request("progress", done=done, total=total)

    def log(self, line: object) -> None:
        """Adds a line to the run's log, as `print` and `logging` do."""
        print(line, file=sys.stderr, flush=True)
