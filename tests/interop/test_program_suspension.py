"""The processes of runs that are suspended, or blocked by a replay mismatch."""

from pathlib import Path

import pytest
from harness import stop_service, wait_until
from programs import (
    KEEP_ACTIVE,
    SUSPEND_SOON,
    TWO_ATTEMPTS,
    define_python,
    define_script,
    send_signal,
    wait_for_output,
    wait_for_state,
)

# Each program waits for the signal `go` if its input is false. Otherwise its second attempt has a
# replay mismatch. Every way of handling an error records an event.
SHELL_PROGRAM = """
    record_event "pid-$$"
    for condition in ERR EXIT TERM HUP; do trap "record_event handler-$condition" $condition; done
    if [ "$(cat)" = true ]; then
      runtree call echo --input "{\\"field$RUNTREE_ATTEMPT\\": 1}" || record_event handler-or
      trap - EXIT
      exit $((RUNTREE_ATTEMPT == 1))
    fi
    runtree signal wait go || record_event handler-or
    trap - EXIT
"""
PYTHON_OPERATION = """
    def wait_or_mismatch(cx, has_mismatch):
        try:
            if has_mismatch:
                return cx.call("echo", {f"field{cx.attempt}": 1})
            return cx.wait_for_signal("go")
        except BaseException:
            record_event("handler-except")
            raise

    def check_attempt(cx, has_mismatch, output):
        assert not has_mismatch or cx.attempt > 1
        return output
"""
PYTHON_PROGRAMS = {
    "function": """
    def main(cx, has_mismatch):
        record_event(f"pid-{os.getpid()}")
        return check_attempt(cx, has_mismatch, wait_or_mismatch(cx, has_mismatch))
    """,
    "thread": """
    async def main(cx, has_mismatch):
        record_event(f"pid-{os.getpid()}")
        output = await asyncio.to_thread(wait_or_mismatch, cx, has_mismatch)
        return check_attempt(cx, has_mismatch, output)
    """,
    # It names no process for the cleanup signal, like a minimal library in another language.
    "protocol": """
    import signal
    from runtree._wire import send_request

    signal.signal(signal.SIGTERM, lambda *_: record_event("handler-TERM"))
    result = {}
    while run := send_request({"verb": "next", **result}):
        record_event(f"pid-{os.getpid()}")
        cx = runtree.Context(run["id"], run["attempt"], None, "", None, None)
        result = {"output": check_attempt(cx, run["input"], wait_or_mismatch(cx, run["input"]))}
    os._exit(0)
    """,
}


def is_alive(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


def list_live_pids(deployment):
    events = deployment.read_event_log()
    pids = {event.removeprefix("pid-") for event in events if event.startswith("pid-")}
    return [pid for pid in pids if is_alive(pid)]


def list_handler_events(deployment):
    return [event for event in deployment.read_event_log() if event.startswith("handler")]


@pytest.mark.parametrize(
    ("program", "keep_active"),
    [("shell", ""), ("function", ""), *((name, KEEP_ACTIVE) for name in PYTHON_PROGRAMS)],
    ids=["shell", "per-run", *(f"persistent-{name}" for name in PYTHON_PROGRAMS)],
)
def test_interrupted_program_exits_without_executing_an_error_handler(
    any_deployment, program, keep_active
):
    keys = [SUSPEND_SOON, TWO_ATTEMPTS, keep_active]
    if program == "shell":
        define_script(any_deployment, "main", SHELL_PROGRAM, *keys)
    else:
        define_python(any_deployment, "main", PYTHON_OPERATION + PYTHON_PROGRAMS[program], *keys)
    any_deployment.start_service("dev")
    suspended_ids = [any_deployment.start_run("main", False) for _ in range(3)]
    blocked_id = any_deployment.start_run("main", True)
    for run_id in suspended_ids:
        wait_for_state(any_deployment, run_id, suspended=True)
    wait_for_state(any_deployment, blocked_id, awaits="replay_mismatch")
    wait_until("every process has exited", lambda: not list_live_pids(any_deployment))

    for index, run_id in enumerate(suspended_ids):
        send_signal(any_deployment, run_id, "go", index)
        assert wait_for_output(any_deployment, run_id) == index
    any_deployment.run_cli("resume", blocked_id, "--match-by-order")
    assert wait_for_output(any_deployment, blocked_id) == {"field1": 1}
    assert list_handler_events(any_deployment) == []


@pytest.mark.parametrize("prefix", ["", "async "], ids=["blocking", "async"])
def test_suspension_calls_the_hooks_but_only_cancellation_unwinds_the_run(any_deployment, prefix):
    source = f"""
        class main:
            {prefix}def run(self, cx, _):
                try:
                    if cx.attempt == 1:
                        cx.wait_for_signal("go")
                    record_event("resumed")
                    threading.Event().wait()
                finally:
                    record_event("finally")

            {prefix}def term(self, cx):
                try:
                    cx.set_param("a", 1)
                except runtree.Problem as error:
                    record_event(f"term-{{error.code}}")

            {prefix}def unload(self):
                record_event("unload")
    """
    define_python(any_deployment, "main", source, SUSPEND_SOON, KEEP_ACTIVE)
    any_deployment.start_service("dev")
    run_id = any_deployment.start_run("main", None)
    wait_for_state(any_deployment, run_id, suspended=True)
    hook_events = ["term-fenced", "unload"]
    assert any_deployment.read_event_log() == hook_events
    send_signal(any_deployment, run_id, "go")
    wait_until("the run has resumed", lambda: "resumed" in any_deployment.read_event_log())
    any_deployment.run_cli("cancel", run_id)
    any_deployment.run_cli("wait", run_id)
    assert any_deployment.read_event_log() == [*hook_events, "resumed", "finally", *hook_events]


@pytest.mark.parametrize("language", ["shell", "python"])
def test_waiting_program_executes_no_error_handler_when_its_worker_stops_or_dies(
    any_deployment, language
):
    keys = ["suspend_after = '1h'"]
    if language == "shell":
        define_script(any_deployment, "main", SHELL_PROGRAM, *keys)
    else:
        source = PYTHON_OPERATION + PYTHON_PROGRAMS["function"]
        define_python(any_deployment, "main", source, KEEP_ACTIVE, *keys)
    any_deployment.env |= {"RUNTREE_LEASE": "3s", "RUNTREE_GRACE": "3s"}
    worker = any_deployment.start_service("worker")
    crashed_id = any_deployment.start_run("main", False)
    wait_for_state(any_deployment, crashed_id, waiting=True)
    any_deployment.kill_process(worker.process)
    wait_until("the process has exited", lambda: not list_live_pids(any_deployment))

    worker = any_deployment.start_service("worker")
    stopped_id = any_deployment.start_run("main", False)
    wait_for_state(any_deployment, stopped_id, waiting=True)
    stop_service(worker)
    wait_for_state(any_deployment, stopped_id, suspended=True)

    any_deployment.start_service("worker")
    for run_id in [crashed_id, stopped_id]:
        send_signal(any_deployment, run_id, "go", 1)
        assert wait_for_output(any_deployment, run_id) == 1
    assert list_handler_events(any_deployment) == []


@pytest.mark.parametrize("keep_active", ["", KEEP_ACTIVE], ids=["shell", "persistent"])
def test_open_approvals_stay_near_max_waiting_and_block_no_other_run(any_deployment, keep_active):
    approval_count, max_waiting, slot_count = 40, 5, 2
    if keep_active:
        source = PYTHON_OPERATION + PYTHON_PROGRAMS["function"]
        define_python(any_deployment, "approval", source, keep_active)
    else:
        define_script(any_deployment, "approval", SHELL_PROGRAM)
    callback_script = 'runtree signal send "$(xargs)" go --input 1 >&2'
    define_script(any_deployment, "callback", callback_script)
    any_deployment.env["RUNTREE_MAX_WAITING"] = str(max_waiting)
    api = any_deployment.start_service("dev", "--slots", str(slot_count))
    (any_deployment.directory / "inputs.jsonl").write_text("false\n" * approval_count)
    run_ids = any_deployment.run_cli("start", "approval", "--each", "inputs.jsonl").stdout.split()
    process_counts = []

    def are_all_waiting():
        process_counts.append(len(list_live_pids(any_deployment)))
        runs = api.get_json("/v1/runs?activity=approval&limit=100")["runs"]
        return sum(run["waiting"] for run in runs) == approval_count

    wait_until("every approval is waiting", are_all_waiting)
    # A process may take a moment to exit, during which its slot starts another one.
    assert max(process_counts) <= max_waiting + 2 * slot_count
    wait_until("the excess has exited", lambda: len(list_live_pids(any_deployment)) <= max_waiting)
    assert any_deployment.run_cli("call", "add-five", "--input", "1").stdout == "6\n"

    lines = "".join(f'"{run_id}"\n' for run_id in run_ids)
    (any_deployment.directory / "inputs.jsonl").write_text(lines)
    any_deployment.run_cli("start", "callback", "--each", "inputs.jsonl")
    runs = any_deployment.run_cli_json("wait", *run_ids)
    assert [run["output"] for run in runs] == [1] * approval_count
    assert list_handler_events(any_deployment) == []
