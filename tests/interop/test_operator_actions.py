"""How operators find, signal, resume and retry long-running work, in the dashboard and over HTTP."""

import json
import re

import pytest
from harness import wait_until
from playwright.sync_api import expect
from test_dashboard import HTML_INJECTION, click_element, open_page, wait_for_run_page
from test_http import assert_problem
from test_observability import run_doctor, scrape_metrics

MAX_PAGE_WIDTH = 360
# Pays, and then fails until the file `repaired` exists. Its `failure` child refunds the payment.
COMPENSATED_PAYMENT = """(
    cx.queue('echo', 'refund', when='failure'),
    cx.call('do', "record_event('paid')"),
    open('repaired').read(),
)"""
# Calls `echo` with the contents of the file `request`, and again after the signal `go`.
CHANGING_CALL = """(
    cx.call('echo', eval(open('request').read())),
    cx.wait_for_signal('go'),
)[0]"""
EARLIER_INPUT = {"note": HTML_INJECTION}
CHANGED_INPUT = EARLIER_INPUT | {"currency": "EUR"}


def wait_for_field(api, run_id, field):
    """Waits until `field` of the run is truthy, and returns its value."""
    path = f"/v1/runs/{run_id}"
    return wait_until(f"the run has {field}", lambda: api.get_json(path)[field])


def get_overview_count(page, activity, heading):
    """Returns the cell of `activity` in the overview's column `heading`."""
    index = page.locator("thead").first.locator("th").all_inner_texts().index(heading)
    row = page.get_by_role("row").filter(has=page.get_by_role("link", name=activity, exact=True))
    return row.locator("> *").nth(index)


def assert_text_is_escaped_and_fits(page):
    page.set_viewport_size({"width": MAX_PAGE_WIDTH, "height": 700})
    assert "img src" in page.locator("main").inner_text()
    assert page.locator("img[src=x]").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= MAX_PAGE_WIDTH


def test_dashboard_shows_what_suspended_runs_wait_for_and_sends_a_signal(any_deployment, page):
    any_deployment.write_config(do="suspend_after = '50ms'")
    api = any_deployment.start_service("dev")
    child_expression = f"cx.wait_for_signal({HTML_INJECTION!r}, timeout='3h')"
    parent_id = any_deployment.start_run("do", f"cx.call('do', {child_expression!r})")
    sleeper_id = any_deployment.start_run("do", "cx.sleep('2h')")
    wait_until("all runs are suspended", lambda: scrape_metrics(api, "do")[("suspended",)] == 3)
    assert api.get_json("/v1/backlog")["demand"] == 0
    assert run_doctor(any_deployment, 0)["backlog"].startswith("ok")

    open_page(page, api)
    expect(get_overview_count(page, "do", "Suspended")).to_have_text("3")
    get_overview_count(page, "do", "Suspended").get_by_role("link").click()
    expect(page.locator("tbody .status")).to_have_text(["suspended"] * 3)
    expect(page.locator("tbody")).to_contain_text(f"awaits {HTML_INJECTION}")
    block_reason = page.locator(".block-reason")
    waits = page.get_by_role("region", name="Waiting for")
    open_page(page, api, f"/runs/{sleeper_id}")
    expect(block_reason).to_contain_text("is suspended, and is sleeping for another 1h")
    expect(waits).to_contain_text(re.compile(r"The deadline .* UTC, in 1\d\d min"))
    open_page(page, api, f"/runs/{parent_id}")
    expect(block_reason).to_contain_text("waiting for do, which is suspended, and is waiting for")
    waits.get_by_role("link", name="do").click()
    expect(waits).to_contain_text(f"The signal {HTML_INJECTION}")
    expect(block_reason).to_contain_text("for at most another 2h")
    assert_text_is_escaped_and_fits(page)

    expect(page.get_by_label("Signal name")).to_have_value(HTML_INJECTION)
    page.get_by_label("Value").fill("{")
    click_element(page, "Send the signal", "button")
    expect(page.get_by_role("alert")).to_contain_text("Value: ")
    page.get_by_label("Value").fill('{"approved": true}')
    click_element(page, "Send the signal", "button")
    expect(page.get_by_role("status")).to_have_text("The signal was sent.")
    assert api.wait_for_run(parent_id)["output"] == {"approved": True}
    expect(page.locator(".title .status")).to_have_text("succeeded")
    expect(page.get_by_label("Signal name")).to_have_count(0)


def start_blocked_run(deployment):
    """Returns the API, and the id of a run that a changed input of its child has blocked."""
    deployment.write_config(do="external = true\nsuspend_after = '50ms'")
    api = deployment.start_service("dev")
    request_file = deployment.directory / "request"
    request_file.write_text(repr(EARLIER_INPUT))
    run_id = deployment.start_run("do", CHANGING_CALL)

    def is_suspended_for_signal():
        run = api.get_json(f"/v1/runs/{run_id}")
        return run["suspended"] and run["waiting_for"]["signals"]

    wait_until("the run is suspended", is_suspended_for_signal)
    request_file.write_text(repr(CHANGED_INPUT))
    api.send_request("POST", f"/v1/runs/{run_id}/signals/go")
    assert wait_for_field(api, run_id, "awaits") == "replay_mismatch"
    return api, run_id


@pytest.mark.parametrize(
    "button, expected_output, child_count",
    [
        ("Resume", EARLIER_INPUT, 1),
        ("Keep the earlier child", EARLIER_INPUT, 1),
        ("Start a new child", CHANGED_INPUT, 2),
    ],
)
def test_replay_mismatch_is_reported_and_resumed_in_the_dashboard(
    deployment, page, button, expected_output, child_count
):
    api, run_id = start_blocked_run(deployment)
    assert run_doctor(deployment, 2)["backlog"] == "fault: `do` has 1 blocked by a replay mismatch"
    samples = scrape_metrics(api, "do")
    assert (samples[("blocked",)], samples[("stalled", "replay_mismatch")]) == (1, 1)
    assert api.get_json("/v1/backlog")["demand"] == 0

    open_page(page, api)
    expect(get_overview_count(page, "do", "Blocked")).to_have_text("1")
    click_element(page, "Show the pending runs")
    page.get_by_role("row", name="blocked").get_by_role("link").click()
    expect(page.locator(".block-reason")).to_contain_text("blocked by a replay mismatch")
    for name, expected in [("Earlier input", EARLIER_INPUT), ("Requested input", CHANGED_INPUT)]:
        shown_input = page.get_by_role("region", name=name).locator("pre").inner_text()
        assert json.loads(shown_input) == expected
    assert_text_is_escaped_and_fits(page)
    if button == "Resume":
        (deployment.directory / "request").write_text(repr(EARLIER_INPUT))
    click_element(page, button, "button")
    assert api.wait_for_run(run_id)["output"] == expected_output
    assert len(deployment.run_cli_json("list", "--activity", "echo")) == child_count
    assert scrape_metrics(api, "do")[("blocked",)] == 0


def test_replay_mismatch_is_resumed_over_http(any_deployment):
    api, run_id = start_blocked_run(any_deployment)
    run_path = f"/v1/runs/{run_id}"
    path = f"{run_path}/resume"
    blocked_attempt = api.get_json(run_path)["attempt"]
    for body, detail in [({"decision": "guess"}, "match_by_order"), ([], "must be JSON such as")]:
        assert_problem(api.send_request("POST", path, body), 400, "invalid_input", detail)
    assert api.send_request("POST", path).status == 200
    assert wait_for_field(api, run_id, "awaits") == "replay_mismatch"
    assert api.get_json(run_path)["attempt"] == blocked_attempt + 1
    assert api.send_request("POST", path, {"decision": "match_by_order"}).status == 200
    assert api.wait_for_run(run_id)["output"] == EARLIER_INPUT
    assert_problem(api.send_request("POST", path), 409, "wrong_status", "no replay mismatch")


@pytest.mark.parametrize("mode, payment_count", [("keep_results", 1), ("from_start", 2)])
def test_http_retry_after_a_compensation_requires_a_mode(any_deployment, mode, payment_count):
    any_deployment.write_config(do="external = true")
    api = any_deployment.start_service("dev")
    run_id = api.run_to_completion({"activity": "do", "input": COMPENSATED_PAYMENT})["id"]
    path = f"/v1/runs/{run_id}/retry"
    for body in [None, {}]:
        assert_problem(api.send_request("POST", path, body), 409, "retry_mode_required", "`echo`")
    response = api.send_request("POST", path, {"mode": "again"})
    assert_problem(response, 400, "invalid_input", "keep_results")

    any_deployment.release_barrier("repaired")
    response = api.send_request("POST", path, {"mode": mode})
    assert response.status == 202
    retry_id = response.json["id"]
    assert api.wait_for_run(retry_id)["status"] == "succeeded"
    assert api.send_request("POST", path).json["id"] == retry_id
    assert any_deployment.read_event_log() == ["paid"] * payment_count
    response = api.send_request("POST", f"/v1/runs/{retry_id}/retry")
    assert_problem(response, 409, "wrong_status", "has succeeded")


def test_dashboard_offers_modes_for_a_refused_retry_and_marks_reused_results(deployment, page):
    deployment.write_config(do="")
    api = deployment.start_service("dev")
    run_id = deployment.run_to_completion("do", COMPENSATED_PAYMENT)["id"]
    deployment.release_barrier("repaired")
    open_page(page, api, f"/runs/{run_id}")
    click_element(page, "Retry…")
    click_element(page, "Retry 1 run", "button")
    expect(page.get_by_role("alert")).to_contain_text("may have undone a result")
    click_element(page, "Keep the results", "button")
    expect(page.locator(".title .status")).to_have_text("succeeded")
    expect(page.locator(".tree-node:has(.reused) a")).to_have_text(["do"])
    assert deployment.read_event_log() == ["paid"]

    click_element(page, "Retry…")
    click_element(page, "Retry from the start", "button")
    assert api.wait_for_run(wait_for_run_page(page))["status"] == "succeeded"
    assert deployment.read_event_log() == ["paid", "paid"]
    page.reload()
    expect(page.locator(".timeline tbody tr")).to_have_count(3)
    expect(page.locator(".reused")).to_have_count(0)


def test_bulk_retry_skips_descendants_at_any_depth_and_reports_refusals(deployment, page):
    deployment.write_config(do="", LifecycleHooks="")
    api = deployment.start_service("dev")
    # Neither the parent nor the root of the deepest run is a run of `do`.
    expression = "record_event('leaf'), open('repaired').read()"
    for activity in ["do", "LifecycleHooks", "do"]:
        expression = f"cx.call({activity!r}, {expression!r})"
    deployment.run_to_completion("LifecycleHooks", expression)
    refused_id = deployment.run_to_completion("do", COMPENSATED_PAYMENT)["id"]
    deployment.release_barrier("repaired")

    open_page(page, api, "/runs?status=failed&activity=do")
    click_element(page, "Retry all that match")
    expect(page.locator("main")).to_contain_text("Excluded: 1 run,")
    click_element(page, "Retry 2 runs", "button")
    expect(page.locator("h1")).to_have_text("Retried 1 run")
    expect(page.get_by_role("alert")).to_contain_text(f"retry of run {refused_id} needs a decision")
    click_element(page, "Retry from the start", "button")
    assert api.wait_for_run(wait_for_run_page(page))["retry_of"] == refused_id
    wait_until("the leaf is retried", lambda: deployment.read_event_log().count("leaf") == 2)
    assert deployment.read_event_log().count("paid") == 2
