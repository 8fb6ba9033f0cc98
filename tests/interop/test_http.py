"""The HTTP API, with http.client, curl and Schemathesis as clients."""

import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema_rs
from harness import (
    BINARY_DIRECTORY,
    REPOSITORY_ROOT,
    HttpClient,
    allocate_port,
    stop_service,
    wait_until,
)

UNKNOWN_RUN_ID = "00000000-0000-8000-8000-000000000000"


def assert_problem(response, status, code, detail=""):
    """Asserts that `response` is a problem details error whose detail contains `detail`."""
    assert response.headers["Content-Type"] == "application/problem+json"
    problem = response.json
    assert (response.status, problem["status"], problem["code"]) == (status, status, code), problem
    assert detail in problem["detail"], problem


def test_publish_example_submits_and_waits_with_curl(any_deployment):
    any_deployment.binary = BINARY_DIRECTORY / "runtree"
    any_deployment.env["RUNTREE_TOKEN"] = "s3cret"
    api = any_deployment.start_service(
        "dev", RUNTREE_CONFIG=str(REPOSITORY_ROOT / "examples/publish/runtree.toml")
    )
    script = REPOSITORY_ROOT / "examples/publish/publish.sh"
    result = any_deployment.run_command("sh", script, RUNTREE_LISTEN=f"127.0.0.1:{api.port}")
    run = json.loads(result.stdout)
    assert (run["status"], run["output"]) == ("succeeded", "charged")
    response = api.send_request("POST", "/v1/runs", {"activity": "order"})
    assert_problem(response, 400, "invalid_input", "`customer`")


def test_run_can_be_submitted_awaited_inspected_cancelled_and_retried(any_deployment):
    api = any_deployment.start_service("dev")
    steps = [
        {"Say": "hello"},
        {"Call": []},
        {"Start": []},
        "Wait",
        {"Mark": "started"},
        {"Gate": "barrier"},
    ]
    run = api.submit_runs({"activity": "play", "input": steps, "key": "k"})
    path = f"/v1/runs/{run['id']}"
    assert (run["status"], run["input"], run["key"]) == ("pending", steps, "k")
    assert api.submit_runs({"activity": "play", "input": steps, "key": "k"})["id"] == run["id"]
    queued_run = api.submit_runs(
        {"activity": "echo", "input": 1, "after": run["id"], "when": "failure"}
    )
    assert queued_run["status"] == "deferred"
    assert api.submit_runs({"activity": "echo", "delay": "1h"})["status"] == "scheduled"

    wait_until("the run has reached the barrier", any_deployment.read_event_log)
    assert api.get_json(f"{path}?wait=50ms")["status"] == "running"
    assert_problem(api.send_request("POST", f"{path}/retry"), 409, "wrong_status")
    with ThreadPoolExecutor() as pool:
        wait_future = pool.submit(api.wait_for_run, run["id"])
        assert api.send_request("POST", f"{path}/cancel").status == 200
        assert wait_future.result()["status"] == "cancelled"
    assert api.wait_for_run(queued_run["id"])["output"] == 1
    assert [line["text"] for line in api.get_json(f"{path}/logs")] == ["hello"]
    tree = api.get_json(f"{path}/tree")
    assert sorted(child["link"] for child in tree["children"]) == ["call", "queue", "start"]
    assert api.get_json(f"{path}/tree?brief=true") == tree
    assert any_deployment.run_cli_json("tree", run["id"]) == [tree]

    any_deployment.release_barrier("barrier")
    assert_problem(api.send_request("POST", f"{path}/retry"), 409, "retry_mode_required")
    retry_response = api.send_request("POST", f"{path}/retry", {"mode": "keep_results"})
    assert retry_response.status == 202
    assert api.wait_for_run(retry_response.json["id"])["retry_of"] == run["id"]
    assert [worker["state"] for worker in api.get_json("/v1/workers")] == ["ready"]


def test_json_values_are_preserved_verbatim(any_deployment):
    api = any_deployment.start_service("dev")
    input_json = '[18446744073709551615,-9223372036854775808,0.10,[],{},"𝄞"]'
    run = api.submit_runs(f'\ufeff {{"activity": "echo", "input": {input_json}}}'.encode())
    assert f'"output":{input_json}' in api.send_request("GET", f"/v1/runs/{run['id']}?wait=1m").text


def test_invalid_requests_return_problem_details_and_create_no_run(deployment):
    api = deployment.start_service("dev")
    internal_run_id = deployment.run_cli("start", "special", "--input", "[]").stdout.strip()
    keyed_run = api.submit_runs({"activity": "echo", "input": 1, "key": "k"})
    valid = {"activity": "echo"}
    deeply_nested = b"[" * 100_000 + b"]" * 100_000
    for body, *expected in [
        (b"", 400, "invalid_input", "must be JSON"),
        (b'{"activity": "echo"', 400, "invalid_input", "EOF"),
        (b'{"activity": "echo", "input": 1e999}', 400, "invalid_input", "out of range"),
        (b'{"activity": "echo", "input": %s}' % deeply_nested, 413, "over_limit", "100 levels"),
        (b'{"activity": "\xff"}', 400, "invalid_input", "UTF-8"),
        ([["echo", 1]], 400, "invalid_input", "input 1"),
        (valid | {"inptu": 1}, 400, "invalid_input", "unknown field `inptu`"),
        (valid | {"delay": "soon"}, 400, "invalid_input", "a duration such as"),
        (valid | {"when": "always"}, 400, "invalid_input", "needs `after`"),
        (valid | {"key": "k" * 513}, 400, "invalid_input", "512"),
        (valid | {"input": "x" * (1 << 20)}, 413, "over_limit", "1048576"),
        ([valid] * 10_001, 413, "over_limit", "10000"),
        ([valid, {"activity": "ecko"}], 404, "unknown_activity", "input 2: unknown activity"),
        ([valid, {"activity": "special"}], 403, "not_external", "input 2"),
        ([valid, valid | {"after": UNKNOWN_RUN_ID}], 404, "unknown_run", "input 2"),
        ([valid, valid | {"key": "k"}], 409, "key_conflict", "input 2"),
    ]:
        assert_problem(api.send_request("POST", "/v1/runs", body), *expected)
    response = api.send_request("POST", "/v1/runs", **{"Content-Length": str(17 << 20)})
    assert_problem(response, 413, "over_limit")
    for path, *expected in [
        (f"/v1/runs/{UNKNOWN_RUN_ID}?wait=1m", 404, "unknown_run"),
        ("/v1/runs/seven", 400, "invalid_input", "UUID"),
        (f"/v1/runs/{internal_run_id}?wait=6m", 400, "invalid_input", "5m"),
        (f"/v1/runs/{internal_run_id}?wiat=1s", 400, "invalid_input", "wiat"),
        ("/v1/runs?status=done", 400, "invalid_input", "succeeded"),
        ("/v1/runs?limit=1001", 400, "invalid_input", "1000"),
        ("/v1/runs?cursor=7", 400, "invalid_input", "cursor"),
        ("/v1/backlog?only=ecko", 404, "unknown_activity", "`echo`"),
        ("/v2", 404, "not_found"),
    ]:
        assert_problem(api.send_request("GET", path), *expected)
    assert_problem(api.send_request("DELETE", "/v1/runs"), 405, "method_not_allowed")
    api.wait_for_run(internal_run_id)
    response = api.send_request("POST", f"/v1/runs/{internal_run_id}/retry")
    assert_problem(response, 403, "not_external")
    run_ids = {run["id"] for run in api.get_json("/v1/runs")["runs"]}
    assert run_ids == {internal_run_id, keyed_run["id"]}


def test_pagination_returns_each_run_once_while_new_runs_arrive(any_deployment):
    api = any_deployment.start_service("dev")
    submissions = [
        {"activity": "echo", "input": index, "key": str(index) if index % 2 else None}
        for index in range(700)
    ]
    runs = api.submit_runs(submissions)
    assert [run["input"] for run in runs] == list(range(700))
    failed_run = api.run_to_completion({"activity": "play", "input": ["Fail"]})

    listed_ids = []
    cursor_parameter = ""
    while True:
        page = api.get_json(f"/v1/runs?activity=echo&limit=70{cursor_parameter}")
        assert len(page["runs"]) == 70
        listed_ids += [run["id"] for run in page["runs"]]
        api.submit_runs({"activity": "add-five", "input": 1})
        if page["next"] is None:
            break
        cursor_parameter = f"&cursor={page['next']}"
    assert sorted(listed_ids) == sorted(run["id"] for run in runs)
    assert api.get_json("/v1/runs?status=failed") == {"runs": [failed_run], "next": None}
    assert [run["input"] for run in api.get_json("/v1/runs?key=7")["runs"]] == [7]


def test_run_tree_of_maximum_depth_is_served(deployment):
    api = deployment.start_service("dev")
    root_id = deployment.run_cli("start", "descend", "--input", "1000").stdout.strip()
    api.wait_for_run(root_id)
    original_limit = sys.getrecursionlimit()
    sys.setrecursionlimit(10_000)
    try:
        response = api.send_request("GET", f"/v1/runs/{root_id}/tree")
        assert response.text.count('"children":[') == 1001
    finally:
        sys.setrecursionlimit(original_limit)


def test_token_is_required_except_for_health_probes(deployment):
    error_output = deployment.run_cli("coordinator", "--listen", "0.0.0.0:0", exit_code=2).stderr
    assert "RUNTREE_TOKEN" in error_output
    deployment.env |= {"RUNTREE_TOKEN": "s3cret", "RUST_LOG": "trace"}
    api = deployment.start_service("coordinator")
    for path in ["/v1/runs", "/metrics", "/openapi.json", "/nothing"]:
        for invalid_token in [None, "s3cre", "s3cret2"]:
            response = HttpClient(api.port, invalid_token).send_request("GET", path)
            assert_problem(response, 401, "unauthorized")
    assert HttpClient(api.port).send_request("GET", "/healthz").status == 200
    assert HttpClient(api.port).is_ready()
    assert api.get_json("/v1/runs")["runs"] == []
    assert "s3cret" not in deployment.read_log()


def test_foreign_host_or_origin_cannot_submit_runs_on_loopback(deployment):
    api = deployment.start_service("dev")
    body = {"activity": "echo"}
    for host in ["example.com", f"localhost.example.com:{api.port}", "10.0.0.1"]:
        assert_problem(api.send_request("POST", "/v1/runs", body, Host=host), 403, "foreign_host")
    for origin in ["https://example.com", "null", "http://127.0.0.1:1"]:
        response = api.send_request("POST", "/v1/runs", body, Origin=origin)
        assert_problem(response, 403, "foreign_origin")
    assert api.get_json("/v1/runs")["runs"] == []
    api.submit_runs(body, Host=f"localhost:{api.port}", Origin=f"http://localhost:{api.port}")
    api.submit_runs(body, Host="[::1]:1")


def test_worker_serves_only_probes_and_metrics_until_it_exits(deployment):
    worker = deployment.start_service("worker")
    assert_problem(worker.send_request("POST", "/v1/runs", {"activity": "echo"}), 404, "not_found")
    assert worker.send_request("GET", "/metrics").status == 200
    deployment.run_cli("start", "play", "--input", '[{"Mark": "started"}, {"Gate": "barrier"}]')
    wait_until("the run has started", deployment.read_event_log)
    worker.process.terminate()
    wait_until("the worker reports that it is not ready", lambda: not worker.is_ready())
    assert worker.send_request("GET", "/healthz").status == 200
    deployment.release_barrier("barrier")
    assert worker.process.wait() == 0


def test_shutdown_answers_long_polls_and_invalid_listen_address_is_rejected(deployment):
    deployment.start_service("worker")
    api = deployment.start_service("coordinator")
    result = deployment.run_cli("coordinator", "--listen", f"127.0.0.1:{api.port}", exit_code=2)
    assert "in use" in result.stderr
    result = deployment.run_cli("worker", "--listen", str(allocate_port()), exit_code=2)
    assert "a host and a port" in result.stderr
    run = api.submit_runs({"activity": "echo", "delay": "1h"})
    with socket.create_connection(("127.0.0.1", api.port)) as long_poll:
        long_poll.sendall(
            b"GET /v1/runs/%s?wait=5m HTTP/1.1\r\nHost: localhost\r\n\r\n" % run["id"].encode()
        )
        # Connections are accepted in order, so this response shows that the long poll was accepted.
        assert api.is_ready()
        stop_service(api)
        assert b'"status":"scheduled"' in long_poll.makefile("rb").read()


def test_api_conforms_to_its_openapi_document(deployment):
    api = deployment.start_service("dev", RUNTREE_TOKEN="s3cret")
    runs = []
    for steps in (["Fail"], [{"Call": []}]):
        runs.append(api.run_to_completion({"activity": "play", "input": steps}))
    document = api.get_json("/openapi.json")
    assert len(document["paths"]) == 20
    deployment.run_command(
        Path(sys.executable).with_name("schemathesis"),
        *["run", f"http://127.0.0.1:{api.port}/openapi.json", "-H", "Authorization: Bearer s3cret"],
        *["--checks=all", "--seed=1", "--max-examples=20", "--generation-database=none"],
        # The schema cannot express the syntax of a duration or a cursor.
        "--exclude-checks=positive_data_acceptance",
    )

    # Schemathesis rarely generates a valid activity name or run id, so validate real responses too.
    responses = [
        ("Acceptances", api.submit_runs([{"activity": "echo", "key": "k", "delay": "1h"}]))
    ]
    responses += [("Tree", api.get_json(f"/v1/runs/{run['id']}/tree")) for run in runs]
    for schema_name, response in responses:
        jsonschema_rs.validate(document | {"$ref": f"#/components/schemas/{schema_name}"}, response)


def test_idempotency_key_header_is_applied_and_pending_inbox_item_returns_409(deployment):
    deployment.write_config("[inbox.in]")
    api = deployment.start_service("dev")
    submission = {"activity": "echo"}
    headers = {"Idempotency-Key": "z"}
    first_run = api.submit_runs(submission, **headers)
    assert api.submit_runs(submission, **headers)["id"] == first_run["id"]
    runs = api.submit_runs([submission, submission | {"key": "own"}], **headers)
    assert [run["key"] for run in runs] == ["z/1", "own"]
    item_id = deployment.push_items("in", 1)[0]
    response = api.send_request("GET", f"/v1/runs/{item_id}?wait=10ms")
    assert response.status == 409
    assert "pending in the inbox `in`" in response.text
