"""The package's exceptions, and how an exception is reported to the worker."""

import traceback
from typing import Any


class Problem(Exception):
    """The worker rejected a request, or a called run failed.

    `code` is a stable identifier of the kind of error, such as `call_failed`.
    """

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code

    def __reduce__(self) -> tuple[type["Problem"], tuple[str, str]]:
        # By default, unpickling would call `__init__` with only the message.
        return type(self), (self.code, str(self))


class WaitTimeout(Problem):
    """The timeout of a wait for runs or for a signal has expired. Its `code` is `unreachable`."""


class Permanent(Exception):
    """Raise it to fail the run without a retry."""


class StepFailed(Exception):
    """The function of a step raised an exception, in this attempt or in an earlier one."""


class PermanentStepFailed(StepFailed, Permanent):
    """A step's failure that is not retried."""


class HookTimeout(BaseException):
    """A lifecycle hook exceeded the activity's `hook_timeout`."""


def build_error_result(error: BaseException) -> dict[str, Any]:
    """Logs the traceback of `error`, and returns the request fields that report it."""
    traceback.print_exception(error)
    # The worker rejects JSON that has unpaired surrogates.
    message = str(error).encode(errors="replace").decode()
    if isinstance(error, Problem):
        return {"error": {"message": message, "code": error.code}}
    if isinstance(error, (Permanent, StepFailed)):
        return {"error": {"message": message, "permanent": isinstance(error, Permanent)}}
    if isinstance(error, HookTimeout):
        return {"error": {"message": message, "kind": "timeout"}}
    kind = "error" if isinstance(error, Exception) else "panic"
    return {"error": {"message": f"{type(error).__name__}: {message}", "kind": kind}}
