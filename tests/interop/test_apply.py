"""`runtree apply`, configuration files, and the completion of manual runs over HTTP."""

import os

from harness import stop_service

OLD_CONFIG = "[activity.a]\ncommand = ['cat']\n[activity.gone]\nmanual = true\n"
NEW_CONFIG = (
    "[activity.a]\ncommand = ['cat']\nexternal = true\nattempts = 2\n[flow.f]\neach = 'a'\n"
)


def get_catalog_attempts(deployment):
    """Maps each activity of this module that is in the catalog to its `attempts` setting."""
    (deployment.directory / "empty.toml").touch()
    activities = deployment.run_cli_json("activities", "--config", "empty.toml")
    return {
        activity["name"]: activity["attempts"]
        for activity in activities
        if activity["name"] in ("a", "f", "gone")
    }


def test_apply_prints_its_changes_and_is_atomic(any_deployment):
    config_path = any_deployment.directory / "runtree.toml"
    assert "no runtree.toml" in any_deployment.run_cli("apply", exit_code=2).stderr
    config_path.write_text(OLD_CONFIG)
    assert any_deployment.run_cli("apply").stdout == "+ a\n+ gone\n    manual: true\n"

    for invalid_line, expected_error in [
        ("after = 'b'", "nearest is `a`"),
        ("options = { parallel = 0 }", "1 to 1000"),
    ]:
        config_path.write_text(NEW_CONFIG + invalid_line)
        assert expected_error in any_deployment.run_cli("apply", exit_code=2).stderr
    config_path.write_text(NEW_CONFIG)
    plan = any_deployment.run_cli("apply", "--dry-run", "--prune").stdout
    assert plan == (
        "~ a\n    external: false → true\n    attempts: 1 → 2\n"
        "+ f\n    each: a\n    options: {}\n"
        "- gone\n"
    )
    assert get_catalog_attempts(any_deployment) == {"a": 1, "gone": 1}
    assert any_deployment.run_cli("apply", "--prune").stdout == plan
    assert get_catalog_attempts(any_deployment) == {"a": 2, "f": 1}
    assert {change["action"] for change in any_deployment.run_cli_json("apply")} == {"unchanged"}


def test_service_with_older_config_does_not_revert_apply(any_deployment):
    config_path = any_deployment.directory / "runtree.toml"
    config_path.write_text(OLD_CONFIG)
    any_deployment.run_cli("apply")
    config_path.write_text(NEW_CONFIG)
    any_deployment.run_cli("apply", "--prune")

    # First a superseded config with a new modification time, as after a fresh checkout. Then a
    # config that was never applied, with a modification time before the apply.
    for config, file_times in [
        (OLD_CONFIG, None),
        (OLD_CONFIG.replace("['cat']", "['cat']\nattempts = 9"), (1, 1)),
    ]:
        config_path.write_text(config)
        os.utime(config_path, file_times)
        for subcommand in ["coordinator", "worker"]:
            stop_service(any_deployment.start_service(subcommand))
            assert get_catalog_attempts(any_deployment) == {"a": 2, "f": 1}
    assert "a later `runtree apply`" in any_deployment.read_log()

    any_deployment.start_service("worker")
    config_path.unlink()
    api = any_deployment.start_service("coordinator")
    assert api.run_to_completion({"activity": "a", "input": 7})["output"] == 7
    result = any_deployment.run_cli("call", "f", "--input", "[1, 2]")
    assert result.stdout == '{"done":2,"total":2,"failed":0}\n'

    config_path.write_text(NEW_CONFIG.replace("attempts = 2", "attempts = 3"))
    any_deployment.start_service("coordinator")
    config_path.write_text(OLD_CONFIG)
    any_deployment.start_service("coordinator")
    assert get_catalog_attempts(any_deployment)["a"] == 3


def test_prune_keeps_runs_of_renamed_activity_and_rejects_dangling_flow(any_deployment):
    config_path = any_deployment.directory / "runtree.toml"
    shared_keys = f"command = ['cat']\nid = '{'7' * 32}'\n"
    config_path.write_text(f"[activity.old]\n{shared_keys}{NEW_CONFIG}")
    any_deployment.run_cli("apply")
    run_id = any_deployment.start_run("old", 1)
    config_path.write_text("[flow.f]\neach = 'a'")
    assert "unknown activity `a`" in any_deployment.run_cli("apply", "--prune", exit_code=2).stderr
    config_path.write_text(f"[activity.new]\n{shared_keys}")
    any_deployment.run_cli("apply", "--prune")
    any_deployment.start_service("worker")
    assert any_deployment.run_cli("wait", run_id).stdout == "succeeded\n"


def test_manual_run_is_completed_once_over_http(any_deployment):
    config = "[activity.ask]\nmanual = true\nexternal = true"
    (any_deployment.directory / "runtree.toml").write_text(config)
    api = any_deployment.start_service("coordinator")
    approved_run, declined_run, delayed_run = api.submit_runs(
        [{"activity": "ask"}, {"activity": "ask"}, {"activity": "ask", "delay": "1h"}]
    )
    assert (approved_run["status"], approved_run["awaits"]) == ("pending", "completion")
    assert api.get_json("/v1/backlog")["demand"] == 0
    any_deployment.run_cli("doctor", exit_code=0)

    def complete_run(run, body):
        return api.send_request("POST", f"/v1/runs/{run['id']}/complete", body)

    for invalid_body in [b"", [], {"output": 1, "error": "x"}, {"outpt": 1}]:
        assert complete_run(approved_run, invalid_body).status == 400
    assert complete_run(approved_run, {"output": [1]}).json["output"] == [1]
    # Repeating the same result is idempotent, and a different result is a conflict.
    assert complete_run(approved_run, {"output": [1]}).status == 200
    assert complete_run(approved_run, {"output": 2}).status == 409
    error = complete_run(declined_run, {"error": "over budget"}).json["error"]
    assert error == {"kind": "error", "message": "over budget"}
    assert "scheduled" in complete_run(delayed_run, {}).json["detail"]
    echo_run_id = any_deployment.start_run("echo", 1)
    assert "not a manual" in any_deployment.run_cli("complete", echo_run_id, exit_code=2).stderr


def test_apply_warns_about_missing_program_or_file(deployment):
    deployment.write_config(
        "activity.a.command = ['pyton3']\nflow.f = { each = 'a', items = 'lost.csv' }"
    )
    warnings = deployment.run_cli("apply", "--dry-run").stderr
    assert "`pyton3`, which was not found" in warnings
    assert "lost.csv, which was not found" in warnings
    deployment.write_config("activity.a.command = ['python3', 'job.py']")
    assert "`job.py`, which was not found" in deployment.run_cli("apply", "--dry-run").stderr
    (deployment.directory / "job.py").touch()
    assert "was not found" not in deployment.run_cli("apply", "--dry-run").stderr


def test_secret_file_is_not_read_when_a_variable_or_flag_overrides_it(deployment):
    (deployment.directory / "runtree.toml").write_text("redis_url_file = 'absent'")
    deployment.run_cli("list")
    redis_url = deployment.env.pop("RUNTREE_REDIS_URL")
    deployment.run_cli("list", "--redis-url", redis_url)
    assert "line 1: redis_url_file: cannot read" in deployment.run_cli("list", exit_code=2).stderr


def test_config_of_another_project_does_not_use_store_in_working_directory(embedded_deployment):
    other_config = embedded_deployment.directory / "other/runtree.toml"
    embedded_deployment.run_cli("init", RUNTREE_DATA="")
    other_config.parent.mkdir()
    other_config.write_text("inbox.theirs = {}")
    result = embedded_deployment.run_cli(
        "apply", "--config", other_config, exit_code=2, RUNTREE_DATA=""
    )
    assert "no store in" in result.stderr
