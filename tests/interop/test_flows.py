"""Flows from runtree.toml, on real workers."""

import json
import os
import pty
import subprocess

import pytest
from harness import wait_until

KEEP_ACTIVE = "keep_active = 'worker'"
FLOW_CONFIG = """
[flow.listed]
each = "do"
before = "before"
after = "after"
external = true
options = { assignment_size = 3, parallel = 2, day = 2027-01-02 }

[flow.paged]
each = "do"
source = "paged_source"
after = "after"

[flow.from-file]
each = "echo"
items = "items.csv"
"""


@pytest.fixture
def flow_deployment(any_deployment):
    any_deployment.write_config(
        do=KEEP_ACTIVE, before="", after="", paged_source=KEEP_ACTIVE, extra_toml=FLOW_CONFIG
    )
    return any_deployment


def start_flow(deployment, items, *flags, **options):
    """Starts the flow `listed` with `items`, and returns the id of its run."""
    lines = "".join(json.dumps(item) + "\n" for item in items)
    (deployment.directory / "items.jsonl").write_text(lines)
    arguments = ["--items", "items.jsonl", "--options", json.dumps(options), *flags]
    return deployment.run_cli("flow", "run", "listed", *arguments).stdout.strip()


def get_children(deployment, run_id):
    return deployment.run_cli_json("tree", run_id)[0]["children"]


def wait_for_flow(deployment, flow_id):
    """Waits for a flow and its children. Returns its run, and its children grouped by activity."""
    [run] = deployment.run_cli_json("wait", flow_id)
    child_ids = [child["id"] for child in get_children(deployment, flow_id)]
    deployment.run_cli("wait", flow_id, *child_ids)
    children = {}
    for child in get_children(deployment, flow_id):
        children.setdefault(child["activity"], []).append(child)
    return run, children


def test_before_and_after_hooks_run_once_for_every_final_status(flow_deployment):
    unstarted_flow_id = start_flow(flow_deployment, ["1"])
    flow_deployment.run_cli("cancel", unstarted_flow_id)
    flow_deployment.start_service("worker")
    run, children = wait_for_flow(flow_deployment, unstarted_flow_id)
    assert (run["status"], list(children)) == ("cancelled", ["after"])
    options = {"assignment_size": 3, "parallel": 2, "day": "2027-01-02"}
    report = {
        "run": unstarted_flow_id,
        "options": options,
        "status": "cancelled",
        "done": 0,
        "failed": 0,
    }
    assert children["after"][0]["output"] == report

    valid_items = ["1"] * 7
    mixed_items = ["1", "1 / 0", "1", "1", "1", "1", "1 / 0"]
    # `expected_counts` is the number of succeeded items and the number of failed items.
    for items, flow_options, expected_status, expected_counts, batch_count in [
        (valid_items, {"before": "{'options': {'assignment_size': 4}}"}, "succeeded", (7, 0), 2),
        ([], {}, "succeeded", (0, 0), 0),
        (mixed_items, {}, "failed", (5, 2), 3),
        (mixed_items, {"on_failure": "ignore"}, "succeeded", (5, 2), 3),
        (mixed_items, {"on_failure": "stop", "parallel": 1}, "failed", (1, 1), 1),
        (valid_items, {"before": "{'skip': True}"}, "skipped", (0, 0), 0),
        (valid_items, {"before": "cx.cancel(flow['run'])"}, "cancelled", (0, 0), 0),
        (valid_items, {"before": "1 / 0"}, "failed", (0, 0), 0),
        (valid_items, {"before": "{'skipp': True}"}, "failed", (0, 0), 0),
        (valid_items, {"before": "{'options': {'parallel': 0}}"}, "failed", (0, 0), 0),
    ]:
        flow_id = start_flow(flow_deployment, items, **flow_options)
        run, children = wait_for_flow(flow_deployment, flow_id)
        assert len(children["before"]) == 1
        [after_run] = children["after"]
        report = after_run["output"]
        assert (run["status"], report["status"]) == (expected_status, expected_status), flow_options
        assert (report["done"], report["failed"]) == expected_counts, flow_options
        assert len(children.get("listed (assignment)", [])) == batch_count
        assert report["options"] == run["options"]
        assert run["options"]["assignment_size"] == (4 if batch_count == 2 else 3)

    blocked_item = "wait_for_barrier('never')"
    for final_status in ["cancelled", "failed"]:
        flags = ["--timeout=3s"] if final_status == "failed" else []
        flow_id = start_flow(
            flow_deployment, ["1", "1", blocked_item, "1", "1 / 0", blocked_item], *flags
        )
        wait_until(
            "only the blocked items remain",
            lambda flow_id=flow_id: (
                flow_deployment.run_cli("flow", "progress", flow_id).stdout == "3 1 6\n"
            ),
        )
        if final_status == "cancelled":
            flow_deployment.run_cli("cancel", flow_id)
        _, children = wait_for_flow(flow_deployment, flow_id)
        [after_run] = children["after"]
        report = after_run["output"]
        assert (report["status"], report["done"], report["failed"]) == (final_status, 3, 1)


@pytest.mark.parametrize("flow_name", ["listed", "paged"])
def test_worker_kill_does_not_repeat_succeeded_items(flow_deployment, flow_name):
    flow_deployment.env["RUNTREE_LEASE"] = "3s"
    worker = flow_deployment.start_service("worker")
    if flow_name == "listed":
        items = [f"record_event({index})" for index in range(21)]
        items[13] = "record_event('started') or wait_for_barrier('barrier')"
        flow_id = start_flow(flow_deployment, items, parallel=1)
    else:
        result = flow_deployment.run_cli(
            "flow", "run", flow_name, "--options", '{"assignment_size": 2}'
        )
        flow_id = result.stdout.strip()
    wait_until(
        "the flow is in progress",
        lambda: {"started", "page"} & set(flow_deployment.read_event_log()),
    )
    succeeded_runs = flow_deployment.run_cli_json("list", "--status=succeeded", "--activity=do")
    flow_deployment.kill_process(worker.process)
    flow_deployment.release_barrier("barrier")
    flow_deployment.start_service("worker")

    run, children = wait_for_flow(flow_deployment, flow_id)
    assert run["output"] == {"done": 21, "failed": 0, "total": 21} == run["progress"]
    assert len(flow_deployment.run_cli_json("list", "--activity=do")) == 21
    assert len(children["after"]) == 1
    events = flow_deployment.read_event_log()
    for succeeded_run in succeeded_runs:
        event = succeeded_run["input"].removeprefix("record_event(").removesuffix(")")
        assert events.count(event) == 1
    if flow_name == "listed":
        assert len(succeeded_runs) == 13
        assert run["attempt"] == 2
        assert events.count("before") == 1
        assert events.count("after") == 1
    else:
        assert len(children["paged_source"]) == 3
        assert {str(index) for index in range(21)} <= set(events)


def test_batches_spread_over_workers_within_parallel_limit_and_items_see_progress(flow_deployment):
    flow_deployment.start_service("worker", "--slots=1")
    flow_deployment.start_service("worker", "--slots=1")
    flow_deployment.start_service("worker", "--slots=1")
    item = (
        "record_event('started') or wait_for_barrier('barrier') or cx.flow()['progress']['total']"
    )
    flow_id = start_flow(flow_deployment, [item] * 12)
    wait_until(
        "two items have started", lambda: flow_deployment.read_event_log().count("started") == 2
    )
    children = get_children(flow_deployment, flow_id)
    batches = [child for child in children if child["activity"] == "listed (assignment)"]
    assert len(batches) == len({child["worker"] for child in batches}) == 2
    assert flow_deployment.run_cli("doctor").returncode == 0
    flow_deployment.release_barrier("barrier")
    wait_for_flow(flow_deployment, flow_id)
    item_runs = flow_deployment.run_cli_json("list", "--activity=do")
    assert [run["output"] for run in item_runs] == [12] * 12


def test_failed_items_are_listed_and_retried(flow_deployment):
    flow_deployment.start_service("worker")
    items = ["1", "open('a')  and 1", "2", "3", "open('b') and 2"]
    flow_id = start_flow(flow_deployment, items, before="{'options': {'seen': 1}}")
    wait_for_flow(flow_deployment, flow_id)
    failed_runs = flow_deployment.run_cli_json("flow", "failed", flow_id)
    assert [run["input"] for run in failed_runs] == [items[1], items[4]]

    (flow_deployment.directory / "a").touch()
    partial_retry_id = flow_deployment.run_cli("flow", "retry", flow_id).stdout.strip()
    partial_retry, children = wait_for_flow(flow_deployment, partial_retry_id)
    assert partial_retry["progress"] == {"done": 4, "failed": 1, "total": 5}
    assert partial_retry["options"]["seen"] == 1
    assert len(children["after"]) == 1
    assert flow_deployment.run_cli("retry", flow_id).stdout.strip() == partial_retry_id
    failed_runs = flow_deployment.run_cli_json("flow", "failed", partial_retry_id)
    assert [run["input"] for run in failed_runs] == [items[4]]

    (flow_deployment.directory / "b").touch()
    final_retry_id = flow_deployment.run_cli("retry", partial_retry_id).stdout.strip()
    final_retry, _ = wait_for_flow(flow_deployment, final_retry_id)
    assert final_retry["output"] == {"done": 5, "failed": 0, "total": 5}
    assert len(flow_deployment.run_cli_json("list", "--activity=do")) == 5 + 2 + 1
    assert flow_deployment.read_event_log() == ["before", "after", "after", "after"]

    result = flow_deployment.run_cli("flow", "retry", final_retry_id, exit_code=2)
    assert "no failed item" in result.stderr
    result = flow_deployment.run_cli("flow", "retry", final_retry_id, "--from-start")
    wait_for_flow(flow_deployment, result.stdout.strip())
    assert len(flow_deployment.run_cli_json("list", "--activity=do")) == 8 + 5


@pytest.mark.parametrize("on_failure", ["stop", "ignore"])
def test_retry_completes_the_failed_and_the_unprocessed_items(flow_deployment, on_failure):
    flow_deployment.start_service("worker")
    items = [f"record_event({index})" for index in range(7)]
    items[1] = "open('a') and record_event(1)"
    flow_id = start_flow(flow_deployment, items, on_failure=on_failure, parallel=1)
    wait_for_flow(flow_deployment, flow_id)
    (flow_deployment.directory / "a").touch()
    retry_id = flow_deployment.run_cli("flow", "retry", flow_id).stdout.strip()
    retry, _ = wait_for_flow(flow_deployment, retry_id)
    assert retry["output"] == {"done": 7, "failed": 0, "total": 7}
    item_events = [event for event in flow_deployment.read_event_log() if event.isdigit()]
    assert sorted(item_events) == list("0123456")


def test_flow_starts_from_single_item_csv_file_key_or_http(flow_deployment):
    api = flow_deployment.start_service("dev")
    flow_id = flow_deployment.run_cli("flow", "run", "listed", "--single", '"6 * 7"').stdout.strip()
    run, children = wait_for_flow(flow_deployment, flow_id)
    assert (run["status"], list(children), children["do"][0]["output"]) == ("succeeded", ["do"], 42)

    (flow_deployment.directory / "items.csv").write_bytes(
        "\ufeffInvoices;\r\n\r\nwho;sum\r\nLee, Ann;007\r\n;\r\nBo;1,5".encode()
    )
    assert flow_deployment.run_cli("flow", "run", "from-file", "--wait").returncode == 0
    inputs = [run["input"] for run in flow_deployment.run_cli_json("list", "--activity=echo")]
    assert sorted(inputs, key=str) == [
        {"who": "Bo", "sum": "1,5"},
        {"who": "Lee, Ann", "sum": "007"},
    ]
    (flow_deployment.directory / "items.csv").write_text("who,sum\nAnn,1\nBo,2,3\n")
    result = flow_deployment.run_cli("flow", "run", "from-file", "--wait", exit_code=1)
    assert "line 3" in result.stderr
    assert len(flow_deployment.run_cli_json("list", "--activity=echo")) == 2

    keyed_flow_id = start_flow(flow_deployment, ["1"], "--key=k")
    assert start_flow(flow_deployment, ["1"], "--key=k") == keyed_flow_id
    with pytest.raises(AssertionError, match="another input"):
        start_flow(flow_deployment, ["2"], "--key=k")
    http_run = api.submit_runs(
        {"activity": "listed", "input": {"items": ["1", "2"], "options": {"parallel": 1}}}
    )
    assert api.wait_for_run(http_run["id"])["output"]["done"] == 2

    for arguments, expected_error in [
        (["listed"], "needs items"),
        (["echo"], "not a flow"),
        (["listed", "--items", "items.csv"], "line 3"),
        (["paged", "--options", "[]"], "JSON object"),
        (["paged", "--options", '{"paralel": 2}'], "nearest is `parallel`"),
        (["paged", "--options", '{"on_failure": "panic"}'], "ignore"),
    ]:
        result = flow_deployment.run_cli("flow", "run", *arguments, exit_code=2)
        assert expected_error in result.stderr


def read_terminal(controller_fd, terminal_fd):
    """Returns all output of a pseudoterminal.

    A NUL byte marks the end, because one read returns at most 4 KiB and may split a character.
    """
    os.write(terminal_fd, b"\0")
    data = b""
    while not data.endswith(b"\0"):
        data += os.read(controller_fd, 1 << 16)
    return data.decode()


def test_flow_wait_shows_progress_bar_on_a_terminal(deployment):
    deployment.write_config(
        do=KEEP_ACTIVE, before="", after="", paged_source="", extra_toml=FLOW_CONFIG
    )
    deployment.start_service("worker")
    controller_fd, terminal_fd = pty.openpty()
    command = [deployment.binary, "flow", "run", "paged", "--wait"]
    env = deployment.env | {"TERM": "xterm"}
    subprocess.run(command, check=True, env=env, cwd=deployment.directory, stderr=terminal_fd)
    output = read_terminal(controller_fd, terminal_fd)
    assert "█" in output
    assert "21/21" in output


def test_failed_single_item_is_listed(flow_deployment):
    api = flow_deployment.start_service("dev")

    def run_single_item(expression):
        flow_id = flow_deployment.run_cli(
            "flow", "run", "listed", "--single", json.dumps(expression)
        ).stdout.strip()
        flow_deployment.run_cli("wait", flow_id)
        return flow_id

    flow_id = run_single_item("1 / 0")
    [item] = flow_deployment.run_cli_json("flow", "failed", flow_id)
    assert (item["activity"], item["input"], item["parent"]) == ("do", "1 / 0", flow_id)
    assert "ZeroDivisionError" in flow_deployment.run_cli("flow", "failed", flow_id).stdout
    assert f'href="/runs/{item["id"]}"' in api.send_request("GET", f"/runs/{flow_id}").text
    assert flow_deployment.run_cli_json("flow", "failed", run_single_item("1")) == []
