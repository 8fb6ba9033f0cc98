"""The Python SDK, and persistent activity processes (`keep_active`)."""

import json
import os
import signal
import subprocess
import sys
import zipfile

import pytest
from harness import EVENT_LOG_NAME, REPOSITORY_ROOT, stop_service, wait_until

KEEP_ACTIVE_WORKER = "keep_active = 'worker'"
KEEP_ACTIVE_SEQUENCE = "keep_active = 'sequence'"


def call_activity(deployment, activity, input_value):
    """Runs `activity` through `runtree call` and returns its output."""
    result = deployment.run_cli("call", activity, "--input", json.dumps(input_value))
    return json.loads(result.stdout)


@pytest.mark.parametrize("keep_active", ["", KEEP_ACTIVE_WORKER], ids=["per-run", "persistent"])
def test_context_operations_work_and_stdout_goes_to_the_log(any_deployment, keep_active):
    any_deployment.write_config(
        do=f"{keep_active}\nattempts = 2\nbackoff = '1ms'", async_echo=keep_active
    )
    api = any_deployment.start_service("dev", "--slots", "1")
    values = [2**64 - 1, 0.1 + 0.2, [], {}, None, "é𝄞"]
    assert call_activity(any_deployment, "async_echo", values) == values
    run = any_deployment.run_to_completion(
        "do",
        """[
            print("stray"), os.system("echo from a child"), cx.log("logged"), cx.progress(1, 2),
            cx.call("add-five", 1), cx.call_all("async_echo", [1, 2]),
            bool(cx.queue("echo", 3, "always")),
            [child.output for child in cx.wait_all(cx.start_all("add-five", [2, 3]))],
            cx.wait(cx.start("play", ["Fail"])).error["kind"],
            list(ThreadPoolExecutor().map(lambda number: cx.call("add-five", number), [4, 5])),
            cx.set_param("a", 1), cx.call("do", "cx.param('a')", share_params=True),
        ][4:]""",
    )
    assert run["output"] == [6, [1, 2], True, [7, 8], "error", [9, 10], None, 1]
    assert run["progress"] == {"done": 1, "total": 2}
    log_lines = [line["text"] for line in api.get_json(f"/v1/runs/{run['id']}/logs")]
    assert log_lines[-3:] == ["stray", "from a child", "logged"]

    for expression, expected_attempt, expected_kind, expected_message in [
        ("1 / 0", 2, "error", "ZeroDivisionError: division by zero"),
        ("raise_error(runtree.Permanent('not retryable'))", 1, "error", "not retryable"),
        ("cx.call('play', ['Fail'])", 1, "error", "told to fail"),
        ("cx.start('ecko')", 2, "error", "nearest is `echo`"),
        ("sys.exit(3)", 2, "panic", "SystemExit"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 2, "panic", "SIGKILL"),
        ("float('nan')", 1, "error", "the output"),
        ("{1, 2}", 1, "error", "a set cannot be written"),
        ("eval('[' * 101 + ']' * 101)", 1, "error", "100 levels"),
        ("'x' * (1 << 20)", 1, "error", "limit of 1048576"),
    ]:
        run = any_deployment.run_to_completion("do", expression)
        assert (run["attempt"], run["error"]["kind"]) == (expected_attempt, expected_kind), run
        assert expected_message in run["error"]["message"]


@pytest.mark.parametrize("keep_active", ["", KEEP_ACTIVE_WORKER], ids=["per-run", "persistent"])
def test_exit_with_status_0_and_no_result_fails_the_run(any_deployment, keep_active):
    (any_deployment.directory / "exits.py").write_text(
        "import os, runtree\n"
        "def in_run(cx, should_exit): return os._exit(0) if should_exit else None\n"
        "class InLoad:\n"
        "    def load(self): os._exit(0)\n"
        "    def run(self, cx, value): return value\n"
        "runtree.serve(in_run, InLoad)\n"
    )
    keys = f"command = {json.dumps([sys.executable, 'exits.py'])}\n{keep_active}\n"
    any_deployment.write_config(extra_toml=f"[activity.in-run]\n{keys}[activity.in-load]\n{keys}")
    any_deployment.start_service("dev")
    run = any_deployment.run_to_completion("in-run", True)
    assert run["status"] == "failed"
    assert "without sending a result" in run["error"]["message"]
    assert any_deployment.run_to_completion("in-load", None)["status"] == "failed"
    assert any_deployment.run_to_completion("in-run", False)["status"] == "succeeded"


def test_result_is_accepted_if_process_exits_without_reading_the_response(any_deployment):
    any_deployment.write_config(do="")
    any_deployment.start_service("dev")
    send_result = (
        """(wire := runtree._wire._connect()).write(b'{"verb": "next", "output": 7}\\n')"""
    )
    for _ in range(5):
        assert call_activity(any_deployment, "do", f"{send_result}, wire.flush(), os._exit(0)") == 7


def test_failure_unloads_the_instance_and_runs_do_not_share_context(any_deployment):
    any_deployment.write_config(lifecycle_hooks=KEEP_ACTIVE_WORKER)
    api = any_deployment.start_service("dev")
    get_context = (
        "[print('run', cx.id), cx.id, cx.traceparent,"
        " [name for name in os.environ if 'TRACE' in name or 'RUN_ID' in name]]"
    )
    expressions = [get_context, get_context, "1 / 0", get_context, "sys.exit()", get_context]
    runs = [
        any_deployment.run_to_completion("lifecycle_hooks", expression)
        for expression in expressions
    ]
    stop_service(api)

    # Each of the two failures ends an instance, so three instances serve the six runs.
    expected_events = []
    for run_count in [3, 2, 1]:
        expected_events += ["load", *["init", "term"] * run_count, "unload"]
    assert any_deployment.read_event_log() == expected_events
    error_kinds = [run["error"]["kind"] if run["error"] else None for run in runs]
    assert error_kinds == [None, None, "error", None, "panic", None]

    succeeded_runs = [run for run in runs if not run["error"]]
    for run in succeeded_runs:
        _, context_run_id, traceparent, variables = run["output"]
        assert (context_run_id, traceparent[3:35]) == (run["id"], run["trace_id"])
        assert not {"TRACEPARENT", "RUNTREE_RUN_ID"} & set(variables)
        log_lines = [line["text"] for line in any_deployment.run_cli_json("logs", run["id"])]
        assert [line for line in log_lines if line.startswith("run")] == [f"run {run['id']}"]


def test_sequence_reuses_one_instance_until_its_parent_ends(any_deployment):
    any_deployment.write_config(do="", lifecycle_hooks=KEEP_ACTIVE_SEQUENCE)
    any_deployment.start_service("dev", "--slots", "1")
    count_pids = (
        "len({cx.call('lifecycle_hooks', f'os.getpid() + 0 * {index}') for index in range(3)})"
    )
    parent_id = any_deployment.start_run(
        "do", f"[{count_pids}, record_event('called'), wait_for_barrier('barrier')][0]"
    )
    wait_until("the parent has made its calls", lambda: "called" in any_deployment.read_event_log())
    assert any_deployment.read_event_log() == ["load", *["init", "term"] * 3, "called"]
    any_deployment.release_barrier("barrier")
    assert any_deployment.run_cli_json("wait", parent_id)[0]["output"] == 1
    wait_until("the instance is unloaded", lambda: any_deployment.read_event_log()[-1] == "unload")
    nested_calls = "cx.call('lifecycle_hooks', 'cx.call(\"lifecycle_hooks\", \"7\")')"
    assert call_activity(any_deployment, "lifecycle_hooks", nested_calls) == 7


def test_failing_or_hanging_hook_is_reported_and_cleaned_up(any_deployment):
    any_deployment.write_config(
        lifecycle_hooks=f"{KEEP_ACTIVE_WORKER}\nhook_timeout = '3s'\nidle_timeout = '100ms'"
    )
    any_deployment.start_service("dev")
    all_hooks = ["load", "init", "term", "unload"]
    for fault_file, flags, expected_error, expected_hooks in [
        ("fail-load", [], "injected failure in load", ["load"]),
        ("hang-load", [], "load exceeded its hook_timeout of 3s", ["load"]),
        ("fail-init", [], "injected failure in init", all_hooks),
        ("hang-init", ["--timeout=2s"], "timeout of 2s", all_hooks),
        ("hang-term", [], "term exceeded its hook_timeout", all_hooks),
        ("fail-term", [], "injected failure in term", all_hooks),
        ("fail-unload", [], None, all_hooks),
        ("hang-unload", [], None, all_hooks),
    ]:
        (any_deployment.directory / fault_file).touch()
        run = any_deployment.run_to_completion("lifecycle_hooks", "os.getpid()", *flags)
        if expected_error:
            assert expected_error in run["error"]["message"]
        else:
            assert run["status"] == "succeeded"
        wait_until(
            "the expected hooks have run",
            lambda hooks=expected_hooks: any_deployment.read_event_log() == hooks,
        )
        if not expected_error:
            wait_until(
                "the process has exited",
                lambda run=run: not os.path.exists(f"/proc/{run['output']}"),
            )
        (any_deployment.directory / fault_file).unlink()
        (any_deployment.directory / EVENT_LOG_NAME).unlink()


def test_dead_idle_process_is_replaced_and_non_persistent_program_fails(deployment):
    deployment.write_config(
        do=KEEP_ACTIVE_WORKER, extra_toml=f"[activity.cat]\ncommand = ['cat']\n{KEEP_ACTIVE_WORKER}"
    )
    api = deployment.start_service("dev")
    first_pid = call_activity(deployment, "do", "os.getpid()")
    os.kill(first_pid, signal.SIGKILL)
    wait_until("the process has exited", lambda: not is_alive(first_pid))
    second_pid = call_activity(deployment, "do", "setattr(sys, 'stale_cx', cx) or os.getpid()")
    assert second_pid != first_pid
    run = deployment.run_to_completion("do", "sys.stale_cx.start('echo')")
    assert "attempt is over" in run["error"]["message"]
    assert "`next` run" in deployment.run_to_completion("cat", 1)["error"]["message"]
    third_pid = call_activity(deployment, "do", "os.getpid()")
    api.process.kill()
    wait_until("the process has exited with its worker", lambda: not is_alive(third_pid))


def is_alive(pid):
    try:
        with open(f"/proc/{pid}/status") as status_file:
            return "zombie" not in status_file.read()
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_package_builds_as_typed_wheel_without_dependencies(tmp_path):
    build_command = [
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--no-build-isolation",
        "--no-index",
        "-w",
    ]
    subprocess.run([*build_command, tmp_path, REPOSITORY_ROOT / "sdk/python"], check=True)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert "runtree/py.typed" in archive.namelist()
        assert b"Requires-Dist" not in archive.read("runtree-0.1.0.dist-info/METADATA")


def test_wait_raises_when_its_timeout_expires(any_deployment):
    any_deployment.write_config(do="")
    any_deployment.start_service("dev")
    run = any_deployment.run_to_completion(
        "do", "cx.wait(cx.start('echo', delay='1h'), timeout='200ms')"
    )
    assert run["error"]["message"] == "still waiting after 200ms"


def test_program_that_never_calls_serve_fails(deployment):
    deployment.write_config(
        f"[activity.idle]\ncommand = ['{sys.executable}', '-c', 'import runtree']"
    )
    assert "without calling runtree.serve" in deployment.run_cli("run", "idle", exit_code=1).stderr
