"""Steps, sleeps, signals and waits in the Python package."""

import sys

import pytest
from programs import (
    KEEP_ACTIVE,
    SUSPEND_SOON,
    TWO_ATTEMPTS,
    append_config,
    define_activity,
    define_python,
    define_script,
    get_run,
    send_signal,
    wait_for_output,
    wait_for_state,
)
from test_documentation import get_code_blocks


@pytest.mark.parametrize("keep_active", ["", KEEP_ACTIVE], ids=["per-run", "persistent"])
def test_step_results_and_failures_are_the_same_in_a_replay(any_deployment, keep_active):
    source = """
        def describe_step(cx, name, function):
            def record_and_call():
                record_event(name)
                return function()
            try:
                return repr(cx.step(name, record_and_call))
            except runtree.StepFailed as error:
                assert error.__cause__ is None and error.__context__ is None
                return [str(error), isinstance(error, runtree.Permanent)]

        def raise_permanent():
            raise runtree.Permanent("declined")

        def main(cx, _):
            functions = {
                "tuple": lambda: (1, {2: None}, 2**70),
                "none": lambda: None,
                "error": lambda: 1 / 0,
                "permanent": raise_permanent,
                "set": lambda: {1},
                "deep": lambda: eval("[" * 101 + "]" * 101),
                "large": lambda: "x" * (1 << 20),
                "nested": lambda: cx.step("inner", int),
                "call": lambda: cx.call("echo"),
                "coroutine": lambda: asyncio.sleep(0),
                "read": lambda: [cx.progress(1, 2), cx.param("a"), cx.show(cx.id)["status"]],
            }
            results = {name: describe_step(cx, name, call) for name, call in functions.items()}
            if cx.attempt == 1:
                cx.set_param("first", results)
                raise RuntimeError
            assert results == cx.param("first")
            return results
    """
    define_python(any_deployment, "main", source, keep_active, TWO_ATTEMPTS)
    any_deployment.start_service("dev")
    results = wait_for_output(any_deployment, any_deployment.start_run("main", None))
    assert any_deployment.read_event_log() == list(results)
    assert results.pop("tuple") == f"[1, {{'2': None}}, {2**70}]"
    assert results.pop("none") == "None"
    assert results.pop("read") == "[None, None, 'running']"
    assert results.pop("error") == [
        "the step `error` failed: ZeroDivisionError: division by zero",
        False,
    ]
    for name, expected_message in {
        "permanent": "the step `permanent` failed: declined",
        "set": "a set cannot be written as JSON",
        "deep": "100 levels",
        "large": "larger than the limit of 1048576 bytes",
        "nested": "step is not allowed inside the step `nested`",
        "call": "call is not allowed inside the step `call`",
        "coroutine": "define it with `async def`",
    }.items():
        message, is_permanent = results[name]
        assert expected_message in message
        assert is_permanent, name


def test_uncaught_step_failure_is_retried_unless_it_is_permanent(any_deployment):
    source = """
        def main(cx, error_type):
            def fail():
                record_event(error_type)
                raise eval(error_type)("refused")
            cx.step("charge", fail)
    """
    define_python(any_deployment, "main", source, TWO_ATTEMPTS)
    any_deployment.start_service("dev")
    for error_type, expected_attempt, expected_message in [
        ("OSError", 2, "the step `charge` failed: OSError: refused"),
        ("runtree.Permanent", 1, "the step `charge` failed: refused"),
        ("SystemExit", 2, "SystemExit: refused"),
    ]:
        run = any_deployment.run_to_completion("main", error_type)
        assert (run["attempt"], run["error"]["message"]) == (expected_attempt, expected_message)
        assert any_deployment.read_event_log().count(error_type) == expected_attempt


def test_async_steps_run_concurrently_with_each_other_and_with_other_operations(any_deployment):
    source = """
        async def main(cx, _):
            is_called = asyncio.Event()

            async def wait_for_call():
                record_event("step")
                await is_called.wait()
                try:
                    await asyncio.to_thread(cx.sleep, "1s")
                except runtree.Problem as error:
                    return str(error).split(",")[0]

            async def call():
                output = cx.call("add-five", 1)
                is_called.set()
                return output

            steps = [cx.step(name, wait_for_call) for name in "ab"]
            results = await asyncio.gather(*steps, call())
            assert cx.attempt == 2
            return results
    """
    define_python(any_deployment, "main", source, TWO_ATTEMPTS)
    any_deployment.start_service("dev")
    output = wait_for_output(any_deployment, any_deployment.start_run("main", None))
    assert output == [*(f"sleep is not allowed inside the step `{name}`" for name in "ab"), 6]
    assert any_deployment.read_event_log() == ["step"] * 2


def test_sleeps_signals_and_waits_are_replayed_after_each_suspension(any_deployment):
    source = """
        def get_timeout_message(wait):
            try:
                wait()
            except runtree.WaitTimeout as error:
                return f"{error.code}: {error}"

        def main(cx, _):
            slow_id, fast_id = (cx.start("gate", key=key) for key in ["slow", "fast"])
            cx.sleep(timedelta(milliseconds=300))
            deadline = cx.step("deadline", lambda: datetime.now(timezone.utc).isoformat())
            cx.sleep_until(datetime.fromisoformat(deadline) + timedelta(milliseconds=300))
            messages = [
                get_timeout_message(lambda: cx.wait_for_signal("go", timeout="300ms")),
                get_timeout_message(lambda: cx.wait(slow_id, timedelta(milliseconds=300))),
                get_timeout_message(lambda: cx.wait_any([slow_id, fast_id], "300ms")),
            ]
            cx.send_signal(fast_id, "open", 1)
            first_id, outcome = cx.wait_any([slow_id, fast_id])
            assert (first_id, outcome) == (fast_id, runtree.Outcome("succeeded", 1, None))
            cx.send_signal_by_key("gate", "root", "open", 2, key="once")
            cx.push("mail", 1), cx.push_all("mail", [2, 3])
            cx.queue("echo", 4, "always", after=slow_id)
            cx.cancel(slow_id)
            assert cx.wait(slow_id).status == "cancelled"
            return [*messages, cx.wait_for_signal("last")]
    """
    define_python(any_deployment, "main", source, SUSPEND_SOON)
    define_python(any_deployment, "gate", "def main(cx, _): return cx.wait_for_signal('open')")
    append_config(any_deployment, "[inbox.mail]")
    any_deployment.start_service("dev")
    run_id = any_deployment.start_run("main", None)
    waiting_for = {"runs": [], "signals": ["last"], "until": None}
    wait_for_state(any_deployment, run_id, suspended=True, waiting_for=waiting_for)
    send_signal(any_deployment, run_id, "go")
    send_signal(any_deployment, run_id, "last", "done")
    assert wait_for_output(any_deployment, run_id) == [
        "unreachable: still waiting for the signal `go` after 300ms",
        *["unreachable: still waiting after 300ms"] * 2,
        "done",
    ]
    assert get_run(any_deployment, run_id)["attempt"] > 2
    assert any_deployment.get_inbox_sizes() == {"mail": (3, 0)}
    assert len(any_deployment.run_cli_json("list", "--activity", "echo")) == 1
    root_id = any_deployment.start_run("gate", None, "--key", "root")
    assert wait_for_output(any_deployment, root_id) == 2


@pytest.mark.parametrize(
    ("operation", "expected_count", "expected_code", "expected_message"),
    [
        ("cx.sleep_until(datetime(2027, 1, 1))", 0, "invalid_input", "must have a time zone"),
        ("cx.sleep('soon')", 0, "invalid_input", "is not a duration"),
        ("cx.send_signal(cx.id, 'tick')", 1_000, "over_limit", "1000 unconsumed signals"),
        ("cx.step('a', lambda: 'x' * 1_000_000)", 68, "over_limit", "64 MiB of step results"),
    ],
    ids=["naive-datetime", "duration", "signal-count", "step-bytes"],
)
def test_invalid_argument_or_exceeded_limit_raises_problem(
    any_deployment, operation, expected_count, expected_code, expected_message
):
    source = f"""
        def main(cx, _):
            for count in range({expected_count + 1}):
                try:
                    {operation}
                except runtree.Problem as error:
                    return [count, error.code, str(error)]
    """
    define_python(any_deployment, "main", source)
    count, code, message = any_deployment.run_cli_json("run", "main")[0]
    assert (count, code) == (expected_count, expected_code)
    assert expected_message in message


def test_documented_review_runs_as_written(any_deployment):
    [source] = get_code_blocks("docs/python.md", "py")
    (any_deployment.directory / "review.py").write_text(source)
    define_activity(any_deployment, "review", [sys.executable, "review.py"], [SUSPEND_SOON])
    define_script(any_deployment, "notify", "record_event notified")
    any_deployment.start_service("dev")
    run_id = any_deployment.start_run("review", 5)
    wait_for_state(any_deployment, run_id, suspended=True)
    send_signal(any_deployment, run_id, "decision", True)
    assert wait_for_output(any_deployment, run_id) is True
    assert any_deployment.read_event_log() == ["notified"]
