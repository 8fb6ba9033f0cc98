"""Executes a step's function between the requests `begin_step` and `end_step`."""

import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from ._errors import Permanent, PermanentStepFailed, Problem, StepFailed, build_error_result
from ._wire import Connection, get_response_value

# The step whose function is executing in this thread or asyncio task.
current_step_name: ContextVar[str | None] = ContextVar("current_step_name", default=None)


class _Step:
    """One step, which occupies a connection until its result is recorded."""

    def __init__(self, run_id: str, name: str) -> None:
        self._name = name
        self._connection = Connection()
        self.output: object = None
        self._send_request(verb="begin_step", name=name, run=run_id, step=current_step_name.get())

    def _send_request(self, **request: object) -> None:
        self._state = get_response_value(self._connection.exchange_lines(request))

    @property
    def is_recorded(self) -> bool:
        return bool(self._state["status"] != "running")

    @contextmanager
    def record_result(self) -> Iterator[None]:
        """Records `output` as the block leaves it, or the exception that the block raises."""
        token = current_step_name.set(self._name)
        try:
            yield
        except Exception as error:  # noqa: BLE001 - any error is the step's result
            self._send_request(verb="end_step", **build_error_result(error))
        except BaseException:
            # The program is stopping. Closing the connection records nothing, as a crash does.
            self._connection.close()
            raise
        else:
            self._record_output()
        finally:
            current_step_name.reset(token)

    def _record_output(self) -> None:
        try:
            self._send_request(verb="end_step", output=self.output)
        except (Problem, RecursionError, TypeError, ValueError) as error:
            if isinstance(error, Problem) and error.code != "invalid_input":
                raise
            # The output cannot be encoded, or the worker cannot parse it.
            failure = Permanent(f"the result: {error}")
            self._send_request(verb="end_step", **build_error_result(failure))

    def get_result(self) -> Any:
        """Returns or raises the recorded result, so that every attempt sees the same one."""
        self._connection.release()
        if error := self._state["error"]:
            error_type = PermanentStepFailed if error["permanent"] else StepFailed
            raise error_type(f"the step `{self._name}` failed: {error['message']}")
        return self._state["output"]


def execute_step(run_id: str, name: str, function: Callable[[], object]) -> Any:
    step = _Step(run_id, name)
    if not step.is_recorded:
        with step.record_result():
            step.output = function()
            if inspect.iscoroutine(step.output):
                step.output.close()
                raise Permanent("`function` returned a coroutine; define it with `async def`")
    return step.get_result()


async def execute_async_step(
    run_id: str, name: str, function: Callable[[], Awaitable[object]]
) -> Any:
    step = _Step(run_id, name)
    if not step.is_recorded:
        with step.record_result():
            step.output = await function()
    return step.get_result()
