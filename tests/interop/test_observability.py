"""Metrics, logs and `runtree doctor`."""

import json

from harness import allocate_port, stop_service, wait_until
from prometheus_client.openmetrics.parser import text_string_to_metric_families

# An activity name that requires escaping in a metric label.
ESCAPED_NAME = 'a "name" \\ é'


def scrape_metrics(service, activity):
    """Returns the samples of `activity`, or those without that label if it is None.

    Each key is a tuple: the metric name without its prefix, then the values of the other labels.
    """
    samples = {}
    for family in text_string_to_metric_families(service.send_request("GET", "/metrics").text):
        for sample in family.samples:
            if sample.labels.pop("activity", None) == activity:
                key = (sample.name.removeprefix("runtree_"), *sample.labels.values())
                samples[key] = sample.value
    return samples


def test_metrics_count_the_runs_of_the_whole_namespace(any_deployment):
    toml = f"[activity.'{ESCAPED_NAME}']\ncommand = ['cat']\nexternal = true"
    (any_deployment.directory / "runtree.toml").write_text(toml)
    worker = any_deployment.start_service("worker", "--only", "play")
    api = any_deployment.start_service("coordinator")
    parent_steps = [{"Queue": ["failure", []]}, {"Call": [{"Gate": "barrier"}]}]
    runs = api.submit_runs(
        [{"activity": "play", "input": steps} for steps in (parent_steps, ["Fail"], [])]
    )
    delayed_run = api.submit_runs({"activity": "play", "input": [], "delay": "1h"})
    api.submit_runs([{"activity": ESCAPED_NAME}] * 300)

    def has_gauge_values(**expected):
        samples = scrape_metrics(worker, "play")
        return all(samples[(name,)] == value for name, value in expected.items())

    wait_until(
        "the gauges count the runs",
        lambda: has_gauge_values(backlog=0, running=1, waiting=1, deferred=1, scheduled=1),
    )
    wait_until(
        "the backlog age exceeds 0.3 s",
        lambda: scrape_metrics(api, ESCAPED_NAME)[("backlog_age_seconds",)] > 0.3,
    )
    assert scrape_metrics(api, ESCAPED_NAME).items() >= {("backlog",): 300, ("workers",): 0}.items()
    assert api.get_json("/v1/backlog") == {"pending": 300, "running": 1, "demand": 301}
    assert api.get_json("/v1/backlog?only=play")["demand"] == 1

    any_deployment.release_barrier("barrier")
    api.wait_for_run(runs[0]["id"])
    api.send_request("POST", f"/v1/runs/{delayed_run['id']}/cancel")
    assert has_gauge_values(running=0, waiting=0, deferred=0, scheduled=0, workers=1)
    samples = scrape_metrics(api, "play")
    ended_counts = {key[1]: count for key, count in samples.items() if key[0] == "runs_ended_total"}
    assert ended_counts == {"succeeded": 3, "failed": 1, "cancelled": 1, "skipped": 1}
    assert samples[("run_duration_seconds_count",)] == 4
    assert samples[("run_duration_seconds_bucket", "+Inf")] == 4
    assert samples[("run_duration_seconds_bucket", "0.01")] <= 2
    assert samples[("run_duration_seconds_sum",)] > 0
    if "RUNTREE_AMQP_URL" in any_deployment.env:
        assert any_deployment.connect_amqp().call("nothing", 1)["status"] == "rejected"
        wait_until(
            "the rejected message is counted",
            lambda: scrape_metrics(api, None)[("rejected_messages",)] == 1,
        )


def test_json_logs_include_run_and_trace_ids(deployment):
    api = deployment.start_service("dev", RUNTREE_LOG_FORMAT="json")
    run = api.run_to_completion({"activity": "play", "input": [{"Say": 'a "line"\nmore'}, "Fail"]})
    stop_service(api)
    lines = [json.loads(line) for line in deployment.read_log().splitlines()]
    run_lines = [line for line in lines if line.get("run_id") == run["id"]]
    assert [(line["level"], line["message"]) for line in run_lines] == [
        ("warn", 'a "line"\nmore'),
        ("info", "an attempt failed"),
    ]
    contexts = {(line["trace_id"], line["activity"], line["attempt"]) for line in run_lines}
    assert contexts == {(run["trace_id"], "play", 1)}


def run_doctor(deployment, exit_code, **env):
    """Maps each check to "LEVEL: DETAIL". Asserts that exactly the failed checks suggest a fix."""
    findings = deployment.run_cli_json("doctor", exit_code=exit_code, **env)
    assert all((finding["level"] == "ok") == (finding["mend"] is None) for finding in findings)
    return {finding["check"]: f"{finding['level']}: {finding['detail']}" for finding in findings}


def test_doctor_reports_backlog_without_worker(any_deployment, jaeger):
    run_id = any_deployment.run_cli("start", "echo").stdout.strip()
    assert run_doctor(any_deployment, 2)["backlog"].startswith("fault: `echo` has 1 pending")
    assert "start a worker" in any_deployment.run_cli("doctor", exit_code=2).stdout
    any_deployment.start_service("worker")
    any_deployment.run_cli("wait", run_id)
    for protocol, endpoint in [
        ("http/protobuf", jaeger.otlp_http_url),
        ("grpc", jaeger.otlp_grpc_url),
    ]:
        env = {"OTEL_EXPORTER_OTLP_PROTOCOL": protocol, "OTEL_EXPORTER_OTLP_ENDPOINT": endpoint}
        findings = run_doctor(any_deployment, 0, **env)
        assert all(finding.startswith("ok") for finding in findings.values())
        assert "accepts spans" in findings["collector"]


def test_doctor_reports_each_fault_without_leaking_secrets(deployment, jaeger):
    deployment.start_service("dev")
    deployment.connect_amqp().call("nothing", 1)
    wait_until(
        "doctor reports the rejected message",
        lambda: "1 rejected" in deployment.run_cli("doctor").stdout,
    )
    findings = run_doctor(deployment, 0)
    assert findings["redis"].startswith("ok: version ")
    assert findings["rabbitmq"][12].isdigit()

    unreachable_authority = f"user:s3cret@127.0.0.1:{allocate_port()}"
    findings = run_doctor(
        deployment,
        3,
        RUNTREE_REDIS_URL=f"redis://{unreachable_authority}",
        RUNTREE_AMQP_URL=deployment.env["RUNTREE_AMQP_URL"].replace("//", "//guest:s3cret@"),
        OTEL_EXPORTER_OTLP_ENDPOINT=f"http://{unreachable_authority}/s3cret",
    )
    assert findings["redis"].startswith("unreachable")
    assert findings["collector"].startswith("unreachable")
    assert "password" in findings["rabbitmq"]
    assert "s3cret" not in str(findings)
    # The default protocol is HTTP, so the gRPC port is the wrong one.
    findings = run_doctor(deployment, 3, OTEL_EXPORTER_OTLP_ENDPOINT=jaeger.otlp_grpc_url)
    assert findings["collector"].startswith("unreachable")

    for setting in ["appendonly", "appendfsync"]:
        start_redis = deployment.configure_private_server("redis", f"--{setting}", "no")
        redis = start_redis()
        durability_finding = run_doctor(deployment, 2)["durability"]
        assert durability_finding.startswith("fault")
        assert setting in durability_finding
        deployment.kill_process(redis)


def test_embedded_store_can_be_disallowed(deployment):
    env = {"RUNTREE_AMQP_URL": "", "RUNTREE_REDIS_URL": "", "RUNTREE_ALLOW_EMBEDDED": "false"}
    result = deployment.run_cli("dev", exit_code=2, RUNTREE_LOG_FORMAT="", **env)
    assert "RUNTREE_REDIS_URL" in result.stderr
    assert not (deployment.directory / ".runtree").exists()


def test_flow_without_worker_reports_backlog_age(deployment):
    deployment.write_config("activity.lonely.command = ['cat']\nflow.all.each = 'lonely'")
    deployment.run_cli("apply")
    deployment.run_cli("flow", "run", "all", "--single", "1")

    def list_activities_with_backlog_age():
        activities = deployment.run_cli_json("activities")
        return [activity["name"] for activity in activities if activity["oldest_seconds"]]

    wait_until("the flow has a backlog age", lambda: list_activities_with_backlog_age() == ["all"])
    deployment.start_process(
        deployment.binary, "call", "lonely", env=deployment.env, cwd=deployment.directory
    )
    wait_until(
        "the caller logs a warning", lambda: "no worker can take `lonely`" in deployment.read_log()
    )
