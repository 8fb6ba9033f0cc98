"""Inboxes, triggers and real-time flows, on real processes."""

import json
import os
import signal
import sqlite3
from datetime import datetime

from harness import stop_service, wait_until

# The placeholder is the activity of the trigger `t`.
CONFIG_TEMPLATE = """
[inbox.odd]

[[inbox.in.rule]]
when = "type(item) == int && item % 2 == 1"
move_to = "odd"

[[inbox.in.rule]]
when = "item == 'broken' && item.field"
move_to = "odd"

[trigger.t]
inbox = "in"
activity = "{}"
"""


def suspend_process(deployment, process):
    """Sends SIGSTOP while holding the embedded store's write lock, so `process` cannot hold it."""
    database_paths = deployment.directory.glob("data/*.db")
    connections = [sqlite3.connect(path, timeout=60) for path in database_paths]
    for connection in connections:
        connection.execute("BEGIN IMMEDIATE")
    process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED)
    for connection in connections:
        connection.close()


def test_each_item_creates_one_run_while_coordinators_are_suspended_and_killed(any_deployment):
    any_deployment.write_config(
        extra_toml=CONFIG_TEMPLATE.format("echo")
        + "[trigger.u]\ninbox = 'odd'\nactivity = 'add-five'"
    )
    any_deployment.start_service("worker", "--no-coordinator")
    coordinators = [any_deployment.start_service("coordinator") for _ in range(3)]
    suspended_process, killed_process, receiving_process = (
        coordinator.process for coordinator in coordinators
    )
    for round_index in range(6):
        for first_item in range(round_index * 1000, round_index * 1000 + 1000, 100):
            body = "\n".join(map(str, range(first_item, first_item + 100))).encode()
            headers = {"Content-Type": "application/jsonl"}
            response = coordinators[2].send_request("POST", "/v1/inboxes/in/items", body, **headers)
            assert response.status == 202
        if round_index == 2:
            any_deployment.kill_process(killed_process)
        if round_index % 2:
            suspended_process.send_signal(signal.SIGCONT)
        else:
            suspend_process(any_deployment, suspended_process)
    any_deployment.kill_process(receiving_process)
    wait_until(
        "both inboxes are empty",
        lambda: any_deployment.get_inbox_sizes() == {"in": (0, 0), "odd": (0, 0)},
    )
    runs = sorted((run["input"], run["trigger"]) for run in any_deployment.run_cli_json("list"))
    assert runs == [(item, "u" if item % 2 else "t") for item in range(6000)]


def test_trigger_fires_for_items_pushed_before_during_and_by_a_run(any_deployment):
    config = CONFIG_TEMPLATE.format("do") + "max_running = 1"
    any_deployment.write_config(do="external = true\nkeep_active = 'worker'", extra_toml=config)
    any_deployment.run_cli("apply")
    item_ids = any_deployment.push_items("in", "record_event('early'), wait_for_barrier('barrier')")
    assert any_deployment.get_inbox_sizes()["in"] == (1, 0)
    api = any_deployment.start_service("dev")
    wait_until("the first item is running", any_deployment.read_event_log)
    item_ids += any_deployment.push_items("in", "record_event('during')")
    assert any_deployment.get_inbox_sizes()["in"] == (1, 0)
    result = any_deployment.run_cli("wait", item_ids[1], "--timeout", "1ms", exit_code=3)
    assert "still waiting" in result.stderr
    any_deployment.release_barrier("barrier")
    # Build a chain of six items, in which each run pushes the next item as its last step.
    chain = "record_event(1)"
    for _ in range(5):
        chain = f"record_event(1), cx.push('in', {chain!r})"
    item_ids += any_deployment.push_items("in", chain)
    wait_until("the chain has run", lambda: len(any_deployment.read_event_log()) == 8)
    runs = any_deployment.run_cli_json("wait", *item_ids)
    assert {run["status"] for run in runs} == {"succeeded"}
    stop_service(api)
    assert any_deployment.read_event_log() == ["early", "during", *["1"] * 6]


def test_trigger_leaves_items_pending_until_its_activity_is_registered(deployment):
    deployment.write_config(extra_toml=CONFIG_TEMPLATE.format("echo"))
    assert "unknown activity `echo`" in deployment.run_cli("apply", exit_code=2).stderr
    deployment.start_service("coordinator")
    values = [2**64 - 2, -(2**63), 0.1 + 0.2, [], {}, {"é": None}]
    item_ids = deployment.push_items("in", *values)
    assert "`t` cannot fire" in deployment.run_cli("doctor", exit_code=2).stdout
    deployment.start_service("worker", "--no-coordinator")
    assert [run["output"] for run in deployment.run_cli_json("wait", *item_ids)] == values


def test_items_can_be_pushed_over_http_and_amqp(deployment):
    deployment.write_config(extra_toml=CONFIG_TEMPLATE.format("echo"))
    api = deployment.start_service("dev")
    amqp = deployment.connect_amqp()

    def push_item(item, inbox="in", key="k"):
        return api.send_request(
            "POST", f"/v1/inboxes/{inbox}/items", item, **{"Idempotency-Key": key}
        )

    first_push = push_item(2).json
    assert first_push["inbox"] == "in"
    assert push_item(2).json == first_push | {"inbox": None}
    error_responses = [
        push_item(4),
        push_item(2, "inn"),
        push_item(b"{"),
        push_item(2, key="k" * 600),
    ]
    assert [response.status for response in error_responses] == [409, 404, 400, 400]
    assert "the inboxes are `in`, `odd`" in error_responses[1].json["detail"]
    assert amqp.call("in", 2, exchange="inbox", message_id="k")["id"] == first_push["id"]
    assert amqp.call("in", 6, exchange="inbox")["output"] == 6
    assert amqp.call("in", "broken", exchange="inbox")["status"] == "set_aside"
    response = api.send_request("GET", "/metrics")
    assert 'runtree_inbox_items{inbox="in",state="aside"} 1' in response.text

    delayed_reply = amqp.call("in", 8, exchange="inbox", headers={"runtree-delay": "1s"})
    assert "an item takes none of" in delayed_reply["error"]["message"]
    assert amqp.call("new", 8, exchange="inbox")["error"]["kind"] == "unknown_inbox"
    deployment.write_config(extra_toml=CONFIG_TEMPLATE.format("echo") + "[inbox.new]")
    assert deployment.run_cli("apply").stdout == "+ inbox new\n"
    deployment.run_cli("rejected", "retry", "--activity", "new")
    assert [entry["item"] for entry in deployment.run_cli_json("inbox", "list", "new")] == [8]
    assert len(deployment.run_cli_json("list")) == 2


def test_schedule_uses_its_time_zone_and_fires_times_missed_during_downtime(any_deployment):
    config = """[trigger.t]
        cron = "* * * * * *"
        activity = "do"
        input = "cx.scheduled_at"
        missed = "all"
        [trigger.daily]
        cron = "0 6 * * *"
        activity = "do"
        input = "0"
        timezone = "Asia/Kolkata"
        weekend = ["Saturday", "sun"]
        non_working_days = [2027-01-04]"""
    any_deployment.write_config(do="external = true\nkeep_active = 'worker'", extra_toml=config)
    any_deployment.env["TZ"] = "Pacific/Kiritimati"

    def list_triggered_runs():
        return [run for run in any_deployment.run_cli_json("list") if run["trigger"] == "t"]

    for min_count in (2, 6):
        workers = [any_deployment.start_service("worker") for _ in range(2)]
        wait_until(
            "the trigger has fired enough runs",
            lambda min_count=min_count: len(list_triggered_runs()) >= min_count,
        )
        for worker in workers:
            stop_service(worker)
    timestamps = sorted(
        datetime.fromisoformat(run["scheduled_at"]).timestamp() for run in list_triggered_runs()
    )
    assert timestamps == [timestamps[0] + offset for offset in range(len(timestamps))]
    succeeded_runs = [run for run in list_triggered_runs() if run["status"] == "succeeded"]
    assert succeeded_runs
    assert all(run["output"] == run["scheduled_at"] for run in succeeded_runs)
    result = any_deployment.run_cli("trigger", "next", "daily", "--at", "2027-01-01T00:30:00Z")
    assert result.stdout == "2027-01-05T06:00:00+05:30\n"


def test_real_time_flow_survives_worker_kill_and_processes_each_item_once(any_deployment):
    config = (
        "[inbox.in]\n[flow.live]\neach = 'do'\ninbox = 'in'\nbefore = 'before'\nafter = 'after'"
    )
    any_deployment.write_config(do="keep_active = 'worker'", before="", after="", extra_toml=config)
    any_deployment.env["RUNTREE_LEASE"] = "2s"
    worker = any_deployment.start_service("worker")
    flow_id = any_deployment.run_cli("flow", "run", "live").stdout.strip()
    any_deployment.push_items("in", *[f"record_event({index})" for index in range(50)])
    wait_until(
        "the first 50 items have succeeded",
        lambda: any_deployment.run_cli("flow", "progress", flow_id).stdout == "50 0 50\n",
    )
    any_deployment.push_items("in", "record_event('blocked'), wait_for_barrier('barrier')")
    wait_until(
        "the blocking item has started", lambda: "blocked" in any_deployment.read_event_log()
    )
    any_deployment.kill_process(worker.process)
    any_deployment.push_items(
        "in", *[f"record_event({index})" for index in range(50, 100)], "1 / 0"
    )
    api = any_deployment.start_service("dev")
    wait_until(
        "only the blocking item remains",
        lambda: any_deployment.run_cli("flow", "progress", flow_id).stdout == "100 1 102\n",
    )
    any_deployment.run_cli("cancel", flow_id)
    assert api.wait_for_run(flow_id)["status"] == "cancelled"
    any_deployment.release_barrier("barrier")
    [after_run] = api.get_json("/v1/runs?activity=after")["runs"]
    after_output = api.wait_for_run(after_run["id"])["output"]
    assert json.dumps(after_output).count('"done": 101, "failed": 1') == 1
    expected_events = ["before", "blocked", "blocked", "after", *map(str, range(100))]
    assert sorted(any_deployment.read_event_log()) == sorted(expected_events)
    assert "ZeroDivisionError" in any_deployment.run_cli("inbox", "list", "in", "--aside").stdout
    result = any_deployment.run_cli("queue", "live", "--after", flow_id, exit_code=2)
    assert "must be a root" in result.stderr


def test_calendar_template_is_not_overwritten_and_ambiguous_dates_need_an_order(deployment):
    deployment.run_cli("calendar", "template", "days.xlsx")
    assert deployment.run_cli("calendar", "check", "days.xlsx").stdout == ""
    assert "exists" in deployment.run_cli("calendar", "template", "days.xlsx", exit_code=2).stderr
    (deployment.directory / "days.csv").write_text("03/04/2027\n01/02/2027")
    deployment.write_config(
        extra_toml=CONFIG_TEMPLATE.format("echo") + "non_working_days = 'days.csv'"
    )
    assert "date_order" in deployment.run_cli("apply", exit_code=2).stderr
    result = deployment.run_cli("calendar", "check", "days.csv", "--date-order", "DMY")
    assert result.stdout == "2027-02-01\n2027-04-03\n"
