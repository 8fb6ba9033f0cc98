"""Write runtree activities in Python. This package is a thin client of the worker's socket."""

from ._context import Context, Options, Outcome
from ._errors import Permanent, Problem, StepFailed, WaitTimeout
from ._serve import serve

__all__ = [
    "Context",
    "Options",
    "Outcome",
    "Permanent",
    "Problem",
    "StepFailed",
    "WaitTimeout",
    "serve",
]
