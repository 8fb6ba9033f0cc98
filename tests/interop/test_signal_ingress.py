"""Signals that other services send over HTTP and AMQP."""

import json
import os
import signal
import time
from urllib.parse import quote, urlsplit

import jsonschema_rs
import msgpack
import pytest
from harness import stop_service, wait_until
from test_http import UNKNOWN_RUN_ID, assert_problem

SUSPENDING_ACTIVITY = "external = true\nsuspend_after = '50ms'"


def receive_signals(count):
    """Returns the input of a run of `do` that returns the values of `count` signals `value`."""
    return f"[cx.wait_for_signal('value') for _ in range({count})]"


def build_properties(run_key=None, **properties):
    """Returns the arguments with which `AmqpClient` publishes the signal `value`."""
    headers = {"runtree-signal": "value"} | ({"runtree-run-key": run_key} if run_key else {})
    return {"exchange": "signal", "headers": headers} | properties


def test_http_signals_reach_a_suspended_run_once_and_may_arrive_early(any_deployment):
    any_deployment.write_config(do=SUSPENDING_ACTIVITY)
    api = any_deployment.start_service("dev")
    run_key = "loans/é 17"
    key_path = f"/v1/activities/do/keys/{quote(run_key, safe='')}/signals/value"
    early_response = api.send_request("POST", key_path, {"early": True})
    expression = f"cx.set_param('stage', [1]) or {receive_signals(3)}"
    run_id = api.submit_runs({"activity": "do", "input": expression, "key": run_key})["id"]
    assert early_response.status == 202
    assert early_response.json == {"run": run_id, "duplicate": False}

    run_path = f"/v1/runs/{run_id}"
    wait_until("the run is suspended", lambda: api.get_json(run_path)["suspended"])
    run = api.get_json(run_path)
    assert (run["status"], run["worker"]) == ("running", None)
    assert run["waiting_for"] == {"runs": [], "signals": ["value"], "until": None}
    assert api.get_json(f"{run_path}/params") == {"stage": [1]}
    assert api.get_json("/v1/backlog")["demand"] == 0
    document = api.get_json("/openapi.json")
    for schema_name, response in [("Run", run), ("SignalReceipt", early_response.json)]:
        jsonschema_rs.validate(document | {"$ref": f"#/components/schemas/{schema_name}"}, response)

    id_path = f"{run_path}/signals/value"
    key_header = {"Idempotency-Key": "bank-1"}
    assert not api.send_request("POST", id_path, 2, **key_header).json["duplicate"]
    assert api.send_request("POST", key_path, "ignored", **key_header).json["duplicate"]
    assert api.send_request("POST", id_path).status == 202
    assert api.wait_for_run(run_id)["output"] == [{"early": True}, 2, None]
    assert api.send_request("POST", id_path, 2, **key_header).json["duplicate"]
    assert_problem(api.send_request("POST", id_path, 4), 409, "wrong_status", "has ended")


def test_invalid_http_signals_name_their_cause_and_are_not_delivered(deployment):
    deployment.write_config(do="external = true")
    api = deployment.start_service("dev")
    run_id = api.submit_runs({"activity": "do", "input": receive_signals(1)})["id"]
    internal_id = deployment.start_run("special", [], "--delay", "1h")
    path = f"/v1/runs/{run_id}/signals/value"
    for request_path, body, *expected in [
        (path, b"{", 400, "invalid_input"),
        (path, "x" * (1 << 20), 413, "over_limit", "1048576"),
        (f"/v1/runs/{run_id}/signals/{'n' * 200}", 1, 400, "invalid_input", "signal name"),
        ("/v1/runs/seven/signals/value", 1, 400, "invalid_input", "UUID"),
        (f"/v1/runs/{UNKNOWN_RUN_ID}/signals/value", 1, 404, "unknown_run"),
        (f"/v1/runs/{internal_id}/signals/value", 1, 403, "not_external"),
        ("/v1/activities/special/keys/k/signals/value", 1, 403, "not_external"),
        ("/v1/activities/doo/keys/k/signals/value", 1, 404, "unknown_activity", "`do`"),
        (f"/v1/activities/do/keys/{'k' * 513}/signals/value", 1, 400, "invalid_input", "512"),
    ]:
        assert_problem(api.send_request("POST", request_path, body), *expected)
    response = api.send_request("POST", "/v1/activities/specail/keys/k/signals/value")
    assert "special" not in response.text
    api.send_request("POST", path, "valid")
    assert api.wait_for_run(run_id)["output"] == ["valid"]


def test_amqp_signals_are_deduplicated_and_answered(deployment):
    deployment.write_config(do=SUSPENDING_ACTIVITY)
    api = deployment.start_service("dev")
    amqp = deployment.connect_amqp()
    early_reply = amqp.call("do", "early", **build_properties("L1", message_id="m1"))
    run_id = api.submit_runs({"activity": "do", "input": receive_signals(2), "key": "L1"})["id"]
    assert early_reply == {"status": "accepted", "run": run_id, "duplicate": False}
    assert amqp.call(run_id, "ignored", **build_properties(message_id="m1"))["duplicate"]
    wait_until("the run is suspended", lambda: api.get_json(f"/v1/runs/{run_id}")["suspended"])

    properties = build_properties(
        content_type="application/msgpack", reply_to=amqp.reply_queue, correlation_id="c"
    )
    amqp.publish(run_id, msgpack.packb({"n": 2}), **properties)
    _, reply_properties, reply = amqp.receive_message(amqp.reply_queue)
    assert (reply_properties.correlation_id, msgpack.unpackb(reply)["run"]) == ("c", run_id)
    assert api.wait_for_run(run_id)["output"] == ["early", {"n": 2}]


def test_invalid_amqp_signals_are_dead_lettered_and_can_be_retried(deployment):
    deployment.write_config(do="")
    api = deployment.start_service("dev")
    amqp = deployment.connect_amqp()
    run_id = deployment.start_run("do", receive_signals(2), "--key", "L1")
    ended_id = api.run_to_completion({"activity": "echo"})["id"]
    cases = [
        ("do", 1, build_properties("L1"), "not_external", "`do`"),
        (run_id, 2, build_properties(), "not_external", run_id),
        (ended_id, 0, build_properties(), "wrong_status", "has ended"),
        (UNKNOWN_RUN_ID, 0, build_properties(), "unknown_run", UNKNOWN_RUN_ID),
        ("echo", 0, build_properties(), "invalid_input", "must be a run id"),
        ("echo", b"{", build_properties("k"), "invalid_input", "JSON"),
        ("echo", 0, {"exchange": "signal"}, "invalid_input", "header runtree-signal"),
        ("echo", 0, build_properties(headers={"runtree-key": "k"}), "invalid_input", "run-key"),
    ]
    for routing_key, body, properties, kind, detail in cases:
        reply = amqp.call(routing_key, body, **properties)
        assert (reply["status"], reply["error"]["kind"]) == ("rejected", kind), reply
        assert detail in reply["error"]["message"]
        assert routing_key != run_id or "`do`" not in reply["error"]["message"]
    # A submission stays one, whatever its headers say.
    headers = build_properties("L1")["headers"] | {"runtree-is-signal": True}
    assert "unknown header" in amqp.call("do", 3, headers=headers)["error"]["message"]
    messages = deployment.run_cli_json("rejected", "list")
    assert [message["is_signal"] for message in messages] == [True] * len(cases) + [False]
    assert api.send_request("GET", "/rejected").text.count("<small>signal") == len(cases)

    stop_service(api)
    deployment.write_config(do="external = true")
    api = deployment.start_service("dev")
    assert deployment.run_cli("rejected", "retry", exit_code=2).stdout.split() == [run_id] * 2
    assert api.wait_for_run(run_id)["output"] == [1, 2]
    assert deployment.run_cli_json("rejected", "list") == messages[2:]


def start_receivers(deployment, run_count, signal_count):
    """Submits runs with the keys L0, L1 and so on, while no worker runs. Returns their ids."""
    deployment.write_config(do="external = true")
    deployment.run_cli("apply")
    expression = receive_signals(signal_count)
    return [deployment.start_run("do", expression, "--key", f"L{n}") for n in range(run_count)]


def publish_numbers(amqp, run_ids, numbers):
    """Sends each of `numbers` to each run, which it addresses by id and by key in turn."""
    for number in numbers:
        for index, run_id in enumerate(run_ids):
            routing_key, run_key = ("do", f"L{index}") if number % 2 else (run_id, None)
            amqp.publish(routing_key, number, **build_properties(run_key))


def assert_received_in_order(deployment, run_ids, signal_count):
    api = deployment.start_service("dev")
    for run_id in run_ids:
        assert api.wait_for_run(run_id)["output"] == list(range(signal_count))
    assert deployment.run_cli_json("rejected", "list") == []


def test_amqp_signals_keep_their_order_when_the_active_consumer_stops(deployment):
    signal_count = 500
    run_ids = start_receivers(deployment, 4, signal_count)
    active_coordinator = deployment.start_service("coordinator")
    amqp = deployment.connect_amqp()
    assert amqp.call("do", 0, **build_properties("other"))["status"] == "accepted"
    for _ in range(2):
        deployment.start_service("coordinator")
    # While the active consumer is frozen, a backlog builds up behind its prefetched messages.
    active_coordinator.process.send_signal(signal.SIGSTOP)
    publish_numbers(amqp, run_ids, range(signal_count))
    wait_until("the broker has a backlog", lambda: amqp.get_queue_depth("signal") > 1000)
    active_coordinator.process.send_signal(signal.SIGCONT)
    stop_service(active_coordinator)
    assert_received_in_order(deployment, run_ids, signal_count)


@pytest.mark.parametrize("outage", ["killed", "full"])
def test_amqp_signals_keep_their_order_through_an_outage_of_the_state_store(deployment, outage):
    start_redis = deployment.configure_private_server("redis")
    redis = start_redis()
    redis_cli = ["redis-cli", "-u", deployment.env["RUNTREE_REDIS_URL"]]
    signal_count = 400
    run_ids = start_receivers(deployment, 2, signal_count)
    for _ in range(2):
        deployment.start_service("coordinator")
    amqp = deployment.connect_amqp()
    publish_numbers(amqp, run_ids, range(100))
    assert amqp.call("do", 0, **build_properties("other"))["status"] == "accepted"
    publish_numbers(amqp, run_ids, range(100, 200))
    if outage == "killed":
        deployment.kill_process(redis)
    else:
        deployment.run_command(*redis_cli, "CONFIG", "SET", "maxmemory", "1")
    publish_numbers(amqp, run_ids, range(200, signal_count))
    # Longer than the 20 s after which a consumer gives up a failing batch.
    time.sleep(35)
    if outage == "killed":
        start_redis()
    else:
        deployment.run_command(*redis_cli, "CONFIG", "SET", "maxmemory", "0")
    assert_received_in_order(deployment, run_ids, signal_count)


def test_permissions_without_the_signal_queue_disable_only_amqp_signals(deployment):
    rabbitmqctl = os.environ["TEST_RABBITMQCTL"]
    user = deployment.namespace
    names = rf"^{user}\.(submit|inbox|rejected|roots|children|deferred)|^amq\.default$"
    deployment.run_command(rabbitmqctl, "add_user", user, "password")
    deployment.run_command(rabbitmqctl, "set_permissions", user, names, names, names)
    amqp = deployment.connect_amqp()
    address = urlsplit(deployment.env["RUNTREE_AMQP_URL"]).netloc
    deployment.env["RUNTREE_AMQP_URL"] = f"amqp://{user}:password@{address}"
    deployment.write_config(do="external = true")
    deployment.run_cli("apply")
    api = deployment.start_service("dev")
    assert amqp.call("echo", 1)["output"] == 1
    run_id = api.submit_runs({"activity": "do", "input": receive_signals(2)})["id"]
    assert api.send_request("POST", f"/v1/runs/{run_id}/signals/value", "http").status == 202
    assert f"{user}.signal" in json.dumps(deployment.run_cli_json("doctor"))

    deployment.run_command(rabbitmqctl, "set_permissions", user, ".*", ".*", ".*")
    assert f"{user}.signal" not in json.dumps(deployment.run_cli_json("doctor"))
    amqp.publish(run_id, "amqp", **build_properties())
    assert api.wait_for_run(run_id)["output"] == ["http", "amqp"]
    deployment.run_command(rabbitmqctl, "delete_user", user)
