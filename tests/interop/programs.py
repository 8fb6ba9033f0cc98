"""Defines shell scripts and Python functions as command activities, and observes their runs."""

import json
import sys
from textwrap import dedent

from harness import EVENT_LOG_NAME, wait_until

SUSPEND_SOON = "suspend_after = '100ms'"
KEEP_ACTIVE = "keep_active = 'worker'"
TWO_ATTEMPTS = "attempts = 2\nbackoff = '1ms'"

SHELL_PRELUDE = f'record_event() {{ echo "$1" >>{EVENT_LOG_NAME}; }}\n'
PYTHON_PRELUDE = f"""
import asyncio, os, threading
from datetime import datetime, timedelta, timezone
import runtree

def record_event(event):
    with open("{EVENT_LOG_NAME}", "a") as event_log:
        event_log.write(f"{{event}}\\n")
"""


def append_config(deployment, text):
    with open(deployment.directory / "runtree.toml", "a") as config_file:
        config_file.write(f"{text}\n")


def define_activity(deployment, name, command, keys):
    lines = [f"[activity.{name}]", f"command = {json.dumps(command)}", *keys]
    append_config(deployment, "\n".join(lines))


def define_script(deployment, name, script, *keys):
    """Defines the activity `name` as a Bash script under `set -eu`, with the TOML lines `keys`."""
    (deployment.directory / f"{name}.sh").write_text(SHELL_PRELUDE + dedent(script))
    define_activity(deployment, name, ["bash", "-eu", f"{name}.sh"], keys)


def define_python(deployment, name, source, *keys):
    """Defines the activity `name` as the function or class `main` in `source`."""
    program = f"{PYTHON_PRELUDE}{dedent(source)}\nruntree.serve(main)\n"
    (deployment.directory / f"{name}_activity.py").write_text(program)
    define_activity(deployment, name, [sys.executable, f"{name}_activity.py"], keys)


def get_run(deployment, run_id):
    return deployment.run_cli_json("show", run_id)[0]


def wait_for_state(deployment, run_id, **expected_fields):
    """Waits until the run has `expected_fields`, and returns it. It must not end before that."""

    def poll_run():
        run = get_run(deployment, run_id)
        if expected_fields.items() <= run.items():
            return run
        assert not run["ended_at"], run
        return None

    return wait_until(f"run {run_id} has {expected_fields}", poll_run)


def wait_for_output(deployment, run_id):
    """Waits for the run to succeed, and returns its output."""
    [run] = deployment.run_cli_json("wait", run_id)
    assert run["status"] == "succeeded", deployment.run_cli("logs", run_id).stdout + str(run)
    return run["output"]


def send_signal(deployment, run_id, name, value=None):
    deployment.run_cli("signal", "send", run_id, name, "--input", json.dumps(value))
