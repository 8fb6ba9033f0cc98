"""Steps, sleeps, signals and waits of shell scripts, through the command line."""

import json
import re
import subprocess
import sys
import time

import pytest
from harness import TIMEOUT_SECONDS, wait_until
from programs import (
    SUSPEND_SOON,
    TWO_ATTEMPTS,
    append_config,
    define_python,
    define_script,
    get_run,
    send_signal,
    wait_for_output,
    wait_for_state,
)
from test_documentation import get_code_blocks

UNKNOWN_RUN_ID = "01a00000-0000-8000-8000-000000000000"


def test_step_executes_once_and_every_attempt_prints_its_exact_stdout(any_deployment):
    script = r"""
        for number in 1 2; do
          runtree step print -- sh -c 'echo executed >>ledger; echo note >&2; printf "$0"' \
            "\033[1m$number\n\n" >>"stdout-$RUNTREE_ATTEMPT"
        done
        [ "$RUNTREE_ATTEMPT" = 2 ]
        runtree step --json read -- cat
    """
    define_script(any_deployment, "main", script, TWO_ATTEMPTS)
    any_deployment.start_service("dev")
    run_id = any_deployment.start_run("main", 7)
    assert wait_for_output(any_deployment, run_id) == "7\n"
    assert any_deployment.read_event_log() == ["executed"] * 2
    for attempt in [1, 2]:
        stdout = (any_deployment.directory / f"stdout-{attempt}").read_text()
        assert stdout == "\x1b[1m1\n\n\x1b[1m2\n\n"
    log_lines = any_deployment.run_cli_json("logs", run_id)
    assert [line["attempt"] for line in log_lines if line["text"] == "note"] == [1, 1]


def test_step_failure_is_replayed_only_if_a_later_operation_succeeded(any_deployment):
    script = """
        runtree step early -- sh -c 'echo early >>ledger; echo declined >&2; exit 7' \\
          2>"stderr-$RUNTREE_ATTEMPT" || record_event "exit-$?"
        runtree step middle -- true
        runtree step late -- sh -c 'echo late >>ledger; [ "$RUNTREE_ATTEMPT" = 2 ]'
    """
    define_script(any_deployment, "main", script, TWO_ATTEMPTS)
    any_deployment.start_service("dev")
    wait_for_output(any_deployment, any_deployment.start_run("main", None))
    assert any_deployment.read_event_log() == ["early", "exit-1", "late", "exit-1", "late"]
    message = "error: the step `early` failed: declined (exit status: 7)\n"
    assert (any_deployment.directory / "stderr-1").read_text() == f"declined\n{message}"
    assert (any_deployment.directory / "stderr-2").read_text() == message


def test_step_errors_name_their_cause(any_deployment):
    cases = [
        ("runtree step a -- sh -c 'exit 65'", 1, "the step `a` failed: exit status: 65"),
        ("runtree step a -- no-such-program", 2, "cannot run `no-such-program`"),
        (r"runtree step a -- printf '\377'", 1, "stdout is not UTF-8"),
        ("runtree step a -- yes", 1, "the step `a` is larger than the limit of 1048576 bytes"),
        ("runtree step '' -- true", 2, "the step's name: the key is empty"),
        ("runtree step a -- runtree step b -- true", 2, "step is not allowed inside the step `a`"),
        (
            "runtree step a -- sh -c 'runtree call echo'",
            2,
            "call is not allowed inside the step `a`",
        ),
        ("runtree step a -- runtree sleep 1s", 2, "sleep is not allowed inside the step `a`"),
        ("runtree step a -- runtree params set k 1", 2, "set_param is not allowed inside"),
    ]
    for index, (script, _, _) in enumerate(cases):
        define_script(any_deployment, f"case{index}", script, TWO_ATTEMPTS)
    any_deployment.start_service("dev")
    for index, (script, expected_attempt, expected_message) in enumerate(cases):
        run = any_deployment.run_to_completion(f"case{index}", None)
        assert expected_message in run["error"]["message"], script
        assert run["attempt"] == expected_attempt, script
    assert any_deployment.run_cli_json("list", "--activity", "echo") == []


def test_step_allows_reads_and_concurrent_operations_outside_it(any_deployment):
    script = """
        runtree params set count 3
        runtree step slow -- sh -ec '
          runtree progress 1 2; runtree show "$RUNTREE_RUN_ID" >/dev/null; runtree params get count
          touch started; until [ -e finish ]; do sleep 0.02; done' >result &
        until [ -e started ]; do sleep 0.02; done
        runtree step slow -- true 2>stderr || record_event "exit-$?"
        record_event "$(runtree call add-five --input 1)"
        record_event "$(runtree step other -- echo other)"
        touch finish
        wait $!
        cat result
    """
    define_script(any_deployment, "main", script)
    any_deployment.start_service("dev")
    run_id = any_deployment.start_run("main", None)
    assert wait_for_output(any_deployment, run_id) == 3
    assert get_run(any_deployment, run_id)["progress"] == {"done": 1, "total": 2}
    assert any_deployment.read_event_log() == ["exit-2", "6", "other"]
    assert "`slow` is already executing" in (any_deployment.directory / "stderr").read_text()


def test_step_records_nothing_if_its_process_or_its_worker_dies(any_deployment):
    script = """
        if [ "$RUNTREE_ATTEMPT" = 1 ]; then
          runtree step charge -- sh -c 'echo killed >>ledger; kill -KILL $PPID' || true
          runtree step charge -- sh -c 'echo blocked >>ledger; sleep 600'
        fi
        runtree step charge -- echo 1
    """
    define_script(any_deployment, "main", script)
    any_deployment.env["RUNTREE_LEASE"] = "3s"
    worker = any_deployment.start_service("worker")
    run_id = any_deployment.start_run("main", None)
    wait_until("the step has restarted", lambda: "blocked" in any_deployment.read_event_log())
    any_deployment.kill_process(worker.process)
    any_deployment.start_service("worker")
    assert wait_for_output(any_deployment, run_id) == 1
    assert any_deployment.read_event_log() == ["killed", "blocked"]


def test_sleep_keeps_its_deadline_across_attempts(any_deployment):
    script = """
        runtree sleep --until 2001-01-01T00:00:00Z
        runtree sleep 2s
        runtree sleep 1h
    """
    define_script(any_deployment, "main", script, SUSPEND_SOON)
    any_deployment.start_service("dev")
    started_at = time.monotonic()
    run_id = any_deployment.start_run("main", None)
    run = wait_for_state(any_deployment, run_id, suspended=True, attempt=2)
    assert time.monotonic() - started_at >= 2
    assert run["waiting_for"]["until"] > run["started_at"]
    assert "running (suspended, waiting until 20" in any_deployment.run_cli("show", run_id).stdout
    assert any_deployment.run_cli("cancel", run_id).stdout == "cancelled\n"
    assert any_deployment.run_cli("wait", run_id).stdout == "cancelled\n"


def test_signals_are_kept_deduplicated_consumed_in_order_and_replayed(any_deployment):
    script = """
        status=0
        runtree signal wait vote --timeout 1h >first
        runtree signal wait absent --timeout 200ms || status=$?
        second=$(runtree signal wait vote)
        third=$(runtree signal wait vote)
        echo "[$(cat first), $status, $second, $third]"
    """
    define_script(any_deployment, "main", script, SUSPEND_SOON)
    by_key = ["signal", "send", "--activity", "main", "--run-key", "L1", "vote"]
    # Neither the run nor a worker exists yet.
    [receipt] = any_deployment.run_cli_json(*by_key, "--input", "-1", "--key", "bank")
    assert receipt["duplicate"] is False
    result = any_deployment.run_cli(*by_key, "--input", "2", "--key", "bank")
    assert "already sent" in result.stderr
    run_id = any_deployment.start_run("main", None, "--key", "L1")
    assert run_id == receipt["run"] == result.stdout.strip()
    any_deployment.run_cli("signal", "send", run_id, "vote")

    any_deployment.start_service("worker")
    waiting_for = {"runs": [], "signals": ["vote"], "until": None}
    wait_for_state(any_deployment, run_id, suspended=True, waiting_for=waiting_for)
    for arguments in [["show", run_id], ["tree", run_id], ["list"]]:
        stdout = any_deployment.run_cli(*arguments).stdout
        assert "suspended, waiting for the signal `vote`" in stdout
    header, *rows = map(str.split, any_deployment.run_cli("activities").stdout.splitlines())
    [row] = [dict(zip(header, row)) for row in rows if row[0] == "main"]
    assert (row["RUNNING"], row["SUSPENDED"], row["BLOCKED"]) == ("0", "1", "0")

    # A signal that arrives after a timeout does not change what a replay sees.
    send_signal(any_deployment, run_id, "absent")
    send_signal(any_deployment, run_id, "vote", {"a": 10**30})
    assert wait_for_output(any_deployment, run_id) == [-1, 3, None, {"a": 10**30}]


def test_rejected_requests_exit_with_2_and_name_their_cause(any_deployment):
    define_script(any_deployment, "main", "runtree signal wait go")
    any_deployment.start_service("dev")
    ended_id = any_deployment.run_to_completion("echo", None)["id"]
    run_id = any_deployment.start_run("main", None)
    (any_deployment.directory / "large.json").write_text(json.dumps("x" * (1 << 20)))
    send = ["signal", "send"]
    for arguments, expected_error in [
        ([*send, UNKNOWN_RUN_ID, "go"], UNKNOWN_RUN_ID),
        ([*send, ended_id, "go"], "succeeded"),
        ([*send, run_id, "go", "--input", "@large.json"], "larger than the limit of 1048576 bytes"),
        ([*send, run_id, "go", "--input", "yes"], "a JSON string needs quotes"),
        ([*send, run_id, " "], "is blank"),
        ([*send, run_id], "takes ID NAME"),
        ([*send, "go", run_id], '"go"'),
        ([*send, "--activity", "main", "--run-key", "k", run_id, "go"], "takes ID NAME"),
        ([*send, "--activity", "main", "go"], "--run-key"),
        ([*send, "--activity", "mian", "--run-key", "k", "go"], "nearest is `main`"),
        (["signal", "wait", "go"], "signal wait works only inside an activity"),
        (["sleep", "1s"], "sleep works only inside an activity"),
        (["sleep", "1s", "--until", "2027-01-01T00:00:00Z"], "cannot be used with"),
        (["step", "a", "--", "touch", "ledger"], "step works only inside an activity"),
        (["wait", "--any", ended_id, UNKNOWN_RUN_ID], UNKNOWN_RUN_ID),
        (["retry", UNKNOWN_RUN_ID], UNKNOWN_RUN_ID),
        (["retry", ended_id], "--from-start"),
        (["retry", ended_id, "--keep-results", "--from-start"], "cannot be used with"),
        (["resume", UNKNOWN_RUN_ID], UNKNOWN_RUN_ID),
        (["resume", run_id], "has no replay mismatch"),
    ]:
        assert expected_error in any_deployment.run_cli(*arguments, exit_code=2).stderr, arguments
    send_signal(any_deployment, run_id, "go", 1)
    assert wait_for_output(any_deployment, run_id) == 1


def test_replay_repeats_no_signal_push_or_queued_run(any_deployment):
    script = """
        target_id=$(tr -d '"')
        runtree signal send "$target_id" tick --input 1 >&2
        runtree signal send --activity counter --run-key k tick --input 2 >&2
        runtree inbox push mail --input 1 >>"ids-$RUNTREE_ATTEMPT"
        printf '1\\n2\\n' | runtree inbox push mail --each - >>"ids-$RUNTREE_ATTEMPT"
        runtree queue echo --after "$target_id" >>"ids-$RUNTREE_ATTEMPT"
        [ "$RUNTREE_ATTEMPT" = 2 ]
    """
    counter_script = """
        runtree signal wait count >/dev/null
        while value=$(runtree signal wait tick --timeout 0s); do record_event "$value"; done
    """
    define_script(any_deployment, "main", script, TWO_ATTEMPTS)
    define_script(any_deployment, "counter", counter_script)
    append_config(any_deployment, "[inbox.mail]")
    any_deployment.start_service("dev")
    counter_id = any_deployment.start_run("counter", None, "--key", "k")
    wait_for_output(any_deployment, any_deployment.start_run("main", counter_id))
    send_signal(any_deployment, counter_id, "count")
    wait_for_output(any_deployment, counter_id)
    assert any_deployment.read_event_log() == ["1", "2"]
    assert any_deployment.get_inbox_sizes() == {"mail": (3, 0)}
    assert len(any_deployment.run_cli_json("list", "--activity", "echo")) == 1
    first_ids, second_ids = ((any_deployment.directory / f"ids-{n}").read_text() for n in [1, 2])
    assert first_ids == second_ids


def test_wait_any_and_timeouts_give_the_same_result_in_a_replay(any_deployment):
    script = """
        first_id=$(runtree start gate --key first)
        second_id=$(runtree start gate --key second)
        runtree wait "$first_id" --timeout 200ms || record_event "exit-$?"
        runtree wait --any "$first_id" "$second_id" --timeout 0s || record_event "exit-$?"
        runtree signal send "$second_id" open >&2
        [ "$(runtree wait --any "$first_id" "$second_id")" = "$second_id succeeded" ]
        runtree signal send "$first_id" open >&2
        runtree wait "$first_id" >&2
        [ "$RUNTREE_ATTEMPT" = 2 ]
        echo "[\\"$first_id\\", \\"$second_id\\"]"
    """
    define_script(any_deployment, "main", script, TWO_ATTEMPTS)
    define_script(any_deployment, "gate", "runtree signal wait open")
    any_deployment.start_service("dev")
    first_id, second_id = wait_for_output(any_deployment, any_deployment.start_run("main", None))
    assert any_deployment.read_event_log() == ["exit-3"] * 4

    open_id = any_deployment.start_run("gate", None)
    result = any_deployment.run_cli("wait", "--any", open_id, first_id, second_id)
    assert result.stdout == f"{second_id} succeeded\n"
    assert any_deployment.run_cli_json("wait", "--any", open_id, first_id)[0]["id"] == first_id
    result = any_deployment.run_cli("wait", "--any", open_id, "--timeout", "0s", exit_code=3)
    assert "still waiting after 0s" in result.stderr


def test_run_subcommand_continues_a_suspended_run_after_a_sleep_and_a_signal(any_deployment):
    script = """
        runtree step once -- sh -c 'echo step >>ledger'
        runtree sleep 500ms
        runtree call child
        runtree signal wait decision >>ledger
    """
    define_script(any_deployment, "main", script, SUSPEND_SOON)
    define_script(any_deployment, "child", "runtree sleep 500ms; echo 5", SUSPEND_SOON)
    process = any_deployment.start_process(
        any_deployment.binary, "run", "main", env=any_deployment.env, cwd=any_deployment.directory
    )
    wait_until("the notice is printed", lambda: any_deployment.read_log().endswith("\n"))
    [run] = any_deployment.run_cli_json("list", "--activity", "main")
    wait_for_state(any_deployment, run["id"], suspended=True)
    send_signal(any_deployment, run["id"], "decision", True)
    assert process.wait(TIMEOUT_SECONDS) == 0
    assert any_deployment.read_log() == f"run {run['id']} is waiting for the signal `decision`\n5\n"
    assert any_deployment.read_event_log() == ["step", "true"]


def test_live_tree_shows_the_id_of_a_run_that_waits_for_a_signal(embedded_deployment):
    define_script(embedded_deployment, "main", "runtree call child")
    define_script(embedded_deployment, "child", "runtree signal wait decision")
    pty_script = "import pty, sys; pty.spawn(sys.argv[1:])"
    command = [sys.executable, "-c", pty_script, embedded_deployment.binary, "run", "main"]
    process = embedded_deployment.start_process(
        *command,
        env=embedded_deployment.env | {"NO_COLOR": "1"},
        cwd=embedded_deployment.directory,
        stdin=subprocess.DEVNULL,
    )
    match = wait_until(
        "the tree shows the child's id",
        lambda: re.search(r"child  running +([\w-]{36})", embedded_deployment.read_log()),
    )
    send_signal(embedded_deployment, match[1], "decision", 7)
    process.wait(TIMEOUT_SECONDS)
    assert embedded_deployment.read_log().endswith("7\n")


def test_step_occupies_its_socket_connection_until_it_ends(any_deployment):
    source = """
        import json, socket

        def main(cx, requests):
            connection = socket.socket(socket.AF_UNIX)
            connection.connect(os.environ["RUNTREE_CONTEXT"])
            lines = connection.makefile("r")
            responses = []
            for request in requests:
                connection.sendall(json.dumps(request).encode() + b"\\n")
                responses.append(json.loads(lines.readline()))
            return responses
    """
    define_python(any_deployment, "main", source)
    any_deployment.start_service("dev")
    running = {"status": "running", "output": None, "error": None}
    failure = {"message": "m", "permanent": True, "kind": "error"}
    # A string is a part of the expected error message, and any other value is the expected `ok`.
    exchanges = [
        ({"verb": "end_step"}, "needs an earlier `begin_step`"),
        ({"verb": "sleep"}, "exactly one of `duration` and `until`"),
        ({"verb": "send_signal", "name": "a"}, "needs either one run id"),
        ({"verb": "wait_any", "ids": []}, "at least 1 run, got 0"),
        ({"verb": "begin_step", "name": "a", "run": UNKNOWN_RUN_ID}, "attempt is over"),
        ({"verb": "begin_step", "name": "a"}, running),
        ({"verb": "begin_step", "name": "b"}, "step is not allowed inside the step `a`"),
        ({"verb": "next"}, "next is not allowed inside the step `a`"),
        ({"verb": "get_param", "key": "k"}, None),
        ({"verb": "end_step", "outptu": 1}, "unknown field `outptu`"),
        ({"verb": "end_step", "output": 1}, running | {"status": "succeeded", "output": 1}),
        ({"verb": "begin_step", "name": "a"}, running),
        (
            {"verb": "end_step", "error": {"message": "m", "code": "invalid_input"}},
            running | {"status": "failed", "error": failure},
        ),
        ({"verb": "sleep", "duration": "1ms"}, None),
    ]
    run_id = any_deployment.start_run("main", [request for request, _ in exchanges])
    responses = wait_for_output(any_deployment, run_id)
    for (request, expected), response in zip(exchanges, responses, strict=True):
        if isinstance(expected, str):
            assert expected in response["error"]["message"], request
        else:
            assert response == {"ok": expected}, request


@pytest.mark.parametrize(
    ("keys", "expected_error"),
    [
        ("suspend_after = 'soon'", 'line 3: "soon" is not a duration'),
        ("suspend_after = '1m'\nrecoveries = 0", "suspend_after cannot be set with recoveries = 0"),
        ("on_input_change = 'ignore'", "expected `block` or `start_new`"),
    ],
)
def test_invalid_setting_is_rejected(embedded_deployment, keys, expected_error):
    define_script(embedded_deployment, "main", "true", keys)
    assert expected_error in embedded_deployment.run_cli("run", "main", exit_code=2).stderr


def test_documented_approval_script_runs_as_written(any_deployment):
    script = get_code_blocks("docs/command-activities.md", "sh")[1]
    define_script(any_deployment, "main", script, SUSPEND_SOON)
    define_script(any_deployment, "charge", "cat")
    price_program = any_deployment.directory / "fetch-price"
    price_program.write_text("#!/bin/sh\necho priced >>ledger; echo 120\n")
    price_program.chmod(0o755)
    any_deployment.start_service("dev")
    run_id = any_deployment.start_run("main", None)
    wait_for_state(any_deployment, run_id, suspended=True)
    send_signal(any_deployment, run_id, "decision", True)
    assert wait_for_output(any_deployment, run_id) == 120
    assert any_deployment.read_event_log() == ["priced"]
