"""Exported traces, read back from a real Jaeger."""

import json
import secrets
import socket

import pytest
from harness import stop_service, wait_until

CALLER_SPAN_ID = "00000000000000a1"
ENDPOINT_VARIABLE = "OTEL_EXPORTER_OTLP_ENDPOINT"
SECRET = "card-4111"


@pytest.fixture
def traced_deployment(deployment, jaeger):
    deployment.env[ENDPOINT_VARIABLE] = jaeger.otlp_http_url
    return deployment


def create_trace_context(flags="01"):
    """Returns a new trace id and its W3C headers. The flags "01" mean sampled."""
    trace_id = "1" + secrets.token_hex(16)[1:]
    headers = {"traceparent": f"00-{trace_id}-{CALLER_SPAN_ID}-{flags}", "tracestate": "ours=1"}
    return trace_id, headers


def find_spans(spans, name):
    """Returns the spans called `name`, ordered by start time."""
    matching_spans = [span for span in spans if span["operationName"] == name]
    return sorted(matching_spans, key=lambda span: span["startTime"])


@pytest.mark.parametrize("transport", ["http", "amqp", "cli"])
def test_run_tree_is_one_trace_that_continues_the_submitter_trace(
    traced_deployment, jaeger, transport
):
    traced_deployment.start_service("worker", "--only", "retried", OTEL_SERVICE_NAME="parents")
    grpc_variables = {
        ENDPOINT_VARIABLE: jaeger.otlp_grpc_url,
        "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
    }
    traced_deployment.start_service(
        "worker", "--only", "play", OTEL_SERVICE_NAME="children", **grpc_variables
    )
    api = traced_deployment.start_service("coordinator")
    trace_id, headers = create_trace_context()
    steps = [
        {"Mark": SECRET},
        {"Queue": ["always", [{"Say": "after"}]]},
        {"Queue": ["failure", []]},
        {"AtFirst": ["Fail"]},
        {"Call": []},
        {"Start": ["Panic"]},
        "Wait",
    ]
    if transport == "http":
        api.submit_runs({"activity": "retried", "input": steps, "delay": "200ms"}, **headers)
    elif transport == "amqp":
        traced_deployment.connect_amqp().call(
            "retried", steps, headers=headers | {"runtree-delay": "200ms"}
        )
    else:
        variables = {name.upper(): value for name, value in headers.items()}
        traced_deployment.run_cli(
            "start", "retried", "--input", json.dumps(steps), "--delay=200ms", **variables
        )

    spans = jaeger.wait_for_trace(
        trace_id, CALLER_SPAN_ID, process=5, queued=5, deferred=2, scheduled=2, wait=1
    )
    assert {run["trace_id"] for run in api.get_json("/v1/runs")["runs"]} == {trace_id}
    spans_by_id = {span["spanID"]: span for span in spans}
    [root_span] = [span for span in spans if span["parent"] == CALLER_SPAN_ID]
    assert root_span["operationName"] == "send retried"
    assert root_span["tags"]["span.kind"] == "producer"
    first_attempt, second_attempt = find_spans(spans, "process retried")
    assert first_attempt["parent"] == second_attempt["parent"] == root_span["spanID"]
    assert (first_attempt["tags"]["error.type"], first_attempt["tags"]["error"]) == ("error", True)
    assert "error" not in second_attempt["tags"]
    assert second_attempt["tags"].items() >= {
        ("span.kind", "consumer"),
        ("messaging.operation.type", "process"),
        ("messaging.destination.name", "retried"),
        ("messaging.message.id", root_span["tags"]["messaging.message.id"]),
    }
    error_types = [span["tags"].get("error.type") for span in find_spans(spans, "process play")]
    assert error_types == [None, "panic", None]
    assert {span["parent"] for span in find_spans(spans, "wait")} == {second_attempt["spanID"]}
    assert find_spans(spans, "scheduled retried")[0]["duration"] >= 200_000
    next_statuses = {
        span["tags"]["runtree.next_status"] for span in find_spans(spans, "deferred play")
    }
    assert next_statuses == {"pending", "skipped"}
    [user_span] = find_spans(spans, "saying")
    assert spans_by_id[user_span["parent"]]["operationName"] == "process play"
    assert {span["tags"]["w3c.tracestate"] for span in spans} == {"ours=1"}
    assert SECRET not in json.dumps(spans)
    assert "told to" not in json.dumps(spans)


def test_run_from_untraced_submitter_is_exported_under_its_reported_trace_id(deployment, jaeger):
    [run] = deployment.run_cli_json(
        "start", "retried", "--input", '[{"AtFirst": ["Fail"]}, {"Call": []}]'
    )
    deployment.start_service("worker", **{ENDPOINT_VARIABLE: jaeger.otlp_http_url})
    spans = jaeger.wait_for_trace(run["trace_id"], send=2, process=3, queued=2)
    assert [span["operationName"] for span in spans if not span["parent"]] == ["send retried"]


def test_retry_stays_in_the_trace_and_detached_child_starts_a_new_trace(traced_deployment, jaeger):
    api = traced_deployment.start_service("dev")
    run = api.run_to_completion({"activity": "play", "input": [{"StartDetached": []}, "Fail"]})
    api.submit_runs({"activity": "echo", "after": run["id"], "when": "always"})
    api.send_request("POST", f"/v1/runs/{run['id']}/retry", {"mode": "keep_results"})
    spans = jaeger.wait_for_trace(run["trace_id"], process=3)
    assert len(find_spans(spans, "process echo")) == 1
    detached_run = api.get_json(f"/v1/runs/{run['id']}/tree")["children"][0]
    detached_spans = jaeger.wait_for_trace(detached_run["trace_id"], process=1)
    [send_span] = find_spans(detached_spans, "send play")
    assert send_span["tags"]["link"] == run["trace_id"] != detached_run["trace_id"]


def test_attempt_of_killed_worker_is_in_the_trace_with_its_children(traced_deployment, jaeger):
    worker = traced_deployment.start_service("worker", RUNTREE_LEASE="3s")
    api = traced_deployment.start_service("coordinator")
    run = api.submit_runs(
        {"activity": "play", "input": [{"Call": []}, {"AtFirst": [{"Gate": "never"}]}]}
    )
    wait_until(
        "the wait span is exported", lambda: find_spans(jaeger.get_spans(run["trace_id"]), "wait")
    )
    traced_deployment.kill_process(worker.process)
    traced_deployment.start_service("worker")
    attempts = find_spans(jaeger.wait_for_trace(run["trace_id"], process=3), "process play")
    outcomes = {(str(span["tags"]["attempt"]), span["tags"].get("error.type")) for span in attempts}
    assert len(attempts) == 3
    assert outcomes == {("1", "worker_lost"), ("1", None), ("2", None)}


def test_sampling_decision_is_inherited_from_the_root(traced_deployment, jaeger):
    sampler_variables = {
        "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
        "OTEL_TRACES_SAMPLER_ARG": "0.5",
    }
    worker = traced_deployment.start_service("worker", "--no-coordinator")
    api = traced_deployment.start_service("coordinator", **sampler_variables)
    submission = {"activity": "play", "input": [{"Call": []}]}
    unsampled_trace_id, unsampled_headers = create_trace_context("00")
    runs = api.submit_runs([submission] * 40)
    runs.append(api.submit_runs(submission, **unsampled_headers))
    runs = [api.wait_for_run(run["id"]) for run in runs]

    # This run is sampled and exported last, so its arrival shows that the others have arrived.
    _, sampled_headers = create_trace_context()
    last_run = api.run_to_completion(submission, **sampled_headers)
    stop_service(api)
    stop_service(worker)
    jaeger.wait_for_trace(last_run["trace_id"], CALLER_SPAN_ID, send=2, process=2)
    wait_until(
        "the remaining spans are stored", lambda: len(jaeger.get_spans(last_run["trace_id"])) >= 6
    )

    attempt_counts = {
        len(find_spans(jaeger.get_spans(run["trace_id"]), "process play")) for run in runs
    }
    assert attempt_counts == {0, 2}
    assert jaeger.get_spans(unsampled_trace_id) == []


def test_fan_out_of_ten_thousand_children_drops_no_span(traced_deployment, jaeger):
    api = traced_deployment.start_service("dev")
    run = api.run_to_completion({"activity": "play", "input": [{"Fan": 10_000}]})
    spans = jaeger.wait_for_trace(
        run["trace_id"], send=10_001, queued=10_001, process=10_001, wait=1
    )
    assert len(spans) == 30_004


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_buffered_spans_are_exported_on_sigterm(deployment, jaeger, protocol):
    deployment.env |= {
        "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        "OTEL_BSP_SCHEDULE_DELAY": "3600000",
    }
    endpoint = jaeger.otlp_grpc_url if protocol == "grpc" else jaeger.otlp_http_url
    api = deployment.start_service("dev", **{ENDPOINT_VARIABLE: endpoint})
    run = api.run_to_completion({"activity": "echo"})
    stop_service(api)
    assert len(jaeger.wait_for_trace(run["trace_id"], send=1, queued=1, process=1)) == 3


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_unresponsive_collector_blocks_neither_runs_nor_shutdown(deployment, protocol):
    # With this export timeout, waiting for an export would exceed the test's timeout.
    deployment.env |= {
        "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        "OTEL_EXPORTER_OTLP_TIMEOUT": "3600000",
    }
    with socket.create_server(("127.0.0.1", 0)) as collector:
        deployment.env[ENDPOINT_VARIABLE] = f"http://127.0.0.1:{collector.getsockname()[1]}"
        api = deployment.start_service("dev", OTEL_BSP_MAX_QUEUE_SIZE="1024")
        run = api.run_to_completion({"activity": "play", "input": [{"Fan": 2_000}]})
        assert run["output"] == []
        assert deployment.run_cli("call", "add-five", "--input", "1").stdout == "6\n"
        stop_service(api)


def test_nothing_is_exported_when_tracing_is_disabled(deployment):
    with socket.create_server(("127.0.0.1", 0)) as collector:
        deployment.env[ENDPOINT_VARIABLE] = f"http://127.0.0.1:{collector.getsockname()[1]}"
        for variables in [{"OTEL_SDK_DISABLED": "TRUE"}, {"OTEL_TRACES_EXPORTER": "none"}]:
            assert deployment.run_cli("run", "echo", "--input", "1", **variables).stdout == "1\n"
        collector.setblocking(False)
        with pytest.raises(BlockingIOError):
            collector.accept()


@pytest.mark.parametrize("transport", ["http", "amqp"])
def test_pending_inbox_item_continues_the_publisher_trace(traced_deployment, jaeger, transport):
    traced_deployment.write_config(
        extra_toml="[inbox.in]\n[trigger.t]\ninbox = 'in'\nactivity = 'play'"
    )
    api = traced_deployment.start_service("dev")
    trace_id, headers = create_trace_context()
    traced_deployment.run_cli("trigger", "pause", "t")
    if transport == "http":
        api.send_request("POST", "/v1/inboxes/in/items", [{"Call": []}], **headers)
    else:
        traced_deployment.connect_amqp().publish("in", [{"Call": []}], "inbox", headers=headers)
    wait_until(
        "the item is in the inbox", lambda: traced_deployment.get_inbox_sizes() == {"in": (1, 0)}
    )
    traced_deployment.run_cli("trigger", "resume", "t")
    spans = jaeger.wait_for_trace(trace_id, CALLER_SPAN_ID, held=1, send=2, process=2)
    top_level_names = {span["operationName"] for span in spans if span["parent"] == CALLER_SPAN_ID}
    assert top_level_names == {"held in", "send play"}


@pytest.mark.parametrize("transport", ["http", "amqp"])
def test_steps_suspensions_and_signals_are_in_the_trace_of_their_run(
    traced_deployment, jaeger, transport
):
    traced_deployment.write_config(do="external = true\nsuspend_after = '50ms'")
    api = traced_deployment.start_service("dev")
    trace_id, headers = create_trace_context()
    expression = "cx.step('price', lambda: 7), cx.wait_for_signal('decision')"
    run_id = api.submit_runs({"activity": "do", "input": expression}, **headers)["id"]
    wait_until("the run is suspended", lambda: api.get_json(f"/v1/runs/{run_id}")["suspended"])
    sender_trace_id, sender_headers = create_trace_context()
    if transport == "http":
        api.send_request("POST", f"/v1/runs/{run_id}/signals/decision", SECRET, **sender_headers)
    else:
        headers = sender_headers | {"runtree-signal": "decision"}
        traced_deployment.connect_amqp().call(run_id, SECRET, exchange="signal", headers=headers)
    assert api.wait_for_run(run_id)["output"] == [7, SECRET]

    spans = jaeger.wait_for_trace(
        trace_id, CALLER_SPAN_ID, process=2, step=1, suspended=1, signal=1
    )
    first_attempt, second_attempt = find_spans(spans, "process do")
    [step] = find_spans(spans, "step price")
    [suspension] = find_spans(spans, "suspended do")
    [signal] = find_spans(spans, "signal decision")
    assert step["parent"] == first_attempt["spanID"]
    assert signal["tags"]["link"] == sender_trace_id
    assert suspension["startTime"] < signal["startTime"]
    assert suspension["startTime"] < second_attempt["startTime"]
    assert not any(span["tags"].get("error") for span in spans)
    assert SECRET not in json.dumps(spans)
