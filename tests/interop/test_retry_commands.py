"""`runtree retry` and `runtree resume`, for command activities."""

import pytest
from harness import wait_until
from programs import (
    TWO_ATTEMPTS,
    define_python,
    define_script,
    get_run,
    wait_for_output,
    wait_for_state,
)

# Its second attempt adds a field to the input of `pay`.
CHANGED_INPUT_SCRIPT = """
    input='{"sum": 5}'
    [ "$RUNTREE_ATTEMPT" = 1 ] || [ -e reverted ] || input='{"sum": 5, "currency": "EUR"}'
    runtree call pay --input "$input"
    [ "$RUNTREE_ATTEMPT" != 1 ]
"""


@pytest.fixture
def pay_deployment(any_deployment):
    define_script(any_deployment, "pay", "record_event pay; cat")
    return any_deployment


def retry_run(deployment, run_id, *flags):
    return deployment.run_cli("retry", run_id, *flags).stdout.strip()


def test_retry_reuses_children_and_steps_unless_it_is_from_the_start(pay_deployment):
    script = """
        runtree step price -- sh -c 'echo price >>ledger'
        runtree call pay >&2
        runtree call ship
    """
    define_script(pay_deployment, "main", script)
    define_script(pay_deployment, "ship", "record_event ship; cat address")
    pay_deployment.start_service("dev")
    failed_id = pay_deployment.run_to_completion("main", None)["id"]
    (pay_deployment.directory / "address").write_text("7")
    retry_id = retry_run(pay_deployment, failed_id)
    assert wait_for_output(pay_deployment, retry_id) == 7
    assert retry_run(pay_deployment, failed_id) == retry_id
    assert pay_deployment.read_event_log() == ["price", "pay", "ship", "ship"]
    tree_lines = pay_deployment.run_cli("tree", retry_id).stdout.splitlines()
    assert ["  reused" in line for line in tree_lines] == [False, True, False]

    wait_for_output(pay_deployment, retry_run(pay_deployment, retry_id, "--from-start"))
    assert pay_deployment.read_event_log()[4:] == ["price", "pay", "ship"]


@pytest.mark.parametrize(("flag", "pay_count"), [("--keep-results", 1), ("--from-start", 2)])
def test_retry_after_a_compensation_needs_a_mode(pay_deployment, flag, pay_count):
    script = "runtree queue echo --when failure >&2; runtree call pay; [ -e fixed ]"
    define_script(pay_deployment, "main", script)
    pay_deployment.start_service("dev")
    failed_id = pay_deployment.run_to_completion("main", None)["id"]
    stderr = pay_deployment.run_cli("retry", failed_id, exit_code=2).stderr
    [compensation] = pay_deployment.run_cli_json("list", "--activity", "echo")
    assert compensation["id"] in stderr
    assert "--keep-results or --from-start" in stderr
    (pay_deployment.directory / "fixed").touch()
    wait_for_output(pay_deployment, retry_run(pay_deployment, failed_id, flag))
    assert pay_deployment.read_event_log() == ["pay"] * pay_count


@pytest.mark.parametrize(
    ("flags", "expected_output", "pay_count"),
    [
        ([], {"sum": 5}, 1),
        (["--match-by-order"], {"sum": 5}, 1),
        (["--start-new"], {"sum": 5, "currency": "EUR"}, 2),
    ],
    ids=["reverted", "match-by-order", "start-new"],
)
def test_replay_mismatch_is_shown_until_it_is_resumed(
    pay_deployment, flags, expected_output, pay_count
):
    define_script(pay_deployment, "main", CHANGED_INPUT_SCRIPT, TWO_ATTEMPTS)
    pay_deployment.start_service("dev")
    run_id = pay_deployment.start_run("main", None)
    wait_for_state(pay_deployment, run_id, awaits="replay_mismatch")
    for arguments in [["tree", run_id], ["list"], ["show", run_id]]:
        stdout = pay_deployment.run_cli(*arguments).stdout
        assert "blocked by a replay mismatch" in stdout
    assert '{"sum":5}' in stdout
    assert '{"sum":5,"currency":"EUR"}' in stdout
    header, *rows = map(str.split, pay_deployment.run_cli("activities").stdout.splitlines())
    [row] = [dict(zip(header, row)) for row in rows if row[0] == "main"]
    assert (row["PENDING"], row["BLOCKED"]) == ("0", "1")

    if not flags:
        assert pay_deployment.run_cli("resume", run_id).stdout == "pending\n"
        wait_for_state(pay_deployment, run_id, awaits="replay_mismatch", attempt=3)
        (pay_deployment.directory / "reverted").touch()
    assert pay_deployment.run_cli_json("resume", run_id, *flags)[0]["id"] == run_id
    assert wait_for_output(pay_deployment, run_id) == expected_output
    assert pay_deployment.read_event_log() == ["pay"] * pay_count


def test_on_input_change_start_new_turns_the_check_off(pay_deployment):
    keys = [TWO_ATTEMPTS, "on_input_change = 'start_new'"]
    define_script(pay_deployment, "main", CHANGED_INPUT_SCRIPT, *keys)
    assert pay_deployment.run_cli("run", "main").stdout == '{"sum":5,"currency":"EUR"}\n'
    assert pay_deployment.read_event_log() == ["pay"] * 2


def test_run_subcommand_reports_a_replay_mismatch_and_continues_after_resume(pay_deployment):
    define_script(pay_deployment, "main", CHANGED_INPUT_SCRIPT, TWO_ATTEMPTS)
    process = pay_deployment.start_process(
        pay_deployment.binary, "run", "main", env=pay_deployment.env, cwd=pay_deployment.directory
    )
    wait_until("the notice is printed", lambda: "replay mismatch" in pay_deployment.read_log())
    [run] = pay_deployment.run_cli_json("list", "--activity", "main")
    assert f"run {run['id']} is blocked" in pay_deployment.read_log()
    pay_deployment.run_cli("resume", run["id"], "--match-by-order")
    wait_until("the process has exited", lambda: process.poll() is not None)
    assert process.returncode == 0
    assert pay_deployment.read_log().endswith('{"sum":5}\n')


def test_program_retries_and_resumes_other_runs_once(pay_deployment):
    source = """
        def main(cx, run_ids):
            blocked_id, succeeded_id = run_ids
            try:
                cx.resume(succeeded_id)
            except runtree.Problem as error:
                record_event(error.code)
            cx.resume(blocked_id, "match_by_order")
            retry_id = cx.retry(succeeded_id, "from_start")
            outcomes = cx.wait_all([blocked_id, retry_id])
            assert cx.attempt == 2
            return [retry_id, *(outcome.output for outcome in outcomes)]
    """
    define_python(pay_deployment, "operator", source, TWO_ATTEMPTS)
    define_script(pay_deployment, "main", CHANGED_INPUT_SCRIPT, TWO_ATTEMPTS)
    pay_deployment.start_service("dev")
    succeeded_id = pay_deployment.run_to_completion("echo", 1)["id"]
    blocked_id = pay_deployment.start_run("main", None)
    wait_for_state(pay_deployment, blocked_id, awaits="replay_mismatch")
    operator_id = pay_deployment.start_run("operator", [blocked_id, succeeded_id])
    retry_id, *outputs = wait_for_output(pay_deployment, operator_id)
    assert outputs == [{"sum": 5}, 1]
    assert get_run(pay_deployment, succeeded_id)["retried_as"] == retry_id
    assert pay_deployment.read_event_log() == ["pay", "wrong_status", "wrong_status"]
