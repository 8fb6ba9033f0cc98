"""The dashboard, in a real Chromium."""

import json
import re
from datetime import UTC, datetime, timedelta
from urllib.parse import urlencode

from harness import wait_until
from playwright.sync_api import expect

HTML_INJECTION = "<img src=x onerror=alert(1)>\"'</textarea>"
CONFIG = """
[inbox.invoices]
[flow.nightly]
each = "echo"
external = true
[activity.approve]
manual = true
"""


def open_page(page, api, path="/"):
    return page.goto(f"http://127.0.0.1:{api.port}{path}")


def click_element(page, name, role="link"):
    page.get_by_role(role, name=name).first.click()


def wait_for_run_page(page):
    """Waits until the browser is on a run's page, and returns the id of that run."""
    page.wait_for_url(re.compile("/runs/"))
    return page.url.split("/runs/")[1][:36]


def test_failed_run_tree_links_to_root_cause_and_can_be_retried(any_deployment, page):
    any_deployment.write_config(do="external = true")
    api = any_deployment.start_service("dev", RUNTREE_JAEGER_URL="http://jaeger.test/")
    grandchild_expression = "print('looking'), open('accounts-file').read()"
    child_expression = f"cx.call('do', {grandchild_expression!r})"
    root_expression = f"cx.queue('echo', when='failure'), cx.call('do', {child_expression!r})"
    open_page(page, api)
    click_element(page, "Start")
    page.get_by_label("Activity").select_option("do")
    page.get_by_label("Input").fill("{")
    click_element(page, "Start", "button")
    expect(page.get_by_role("alert")).to_contain_text("Input: ")
    page.get_by_label("Input").fill(json.dumps(root_expression))
    click_element(page, "Start", "button")
    root_run = api.wait_for_run(wait_for_run_page(page))

    click_element(page, "Overview")
    page.locator("a.error").click()
    expect(page.locator("tbody tr")).to_have_count(3)
    page.locator("tbody a").last.click()
    assert wait_for_run_page(page) == root_run["id"]
    expect(page.locator(".timeline")).to_contain_text("on failure")
    trace_url = page.get_by_role("link", name="Trace in Jaeger").get_attribute("href")
    assert trace_url == f"http://jaeger.test/trace/{root_run['trace_id']}"
    click_element(page, "Go to the root cause")
    expect(page.locator(".log")).to_contain_text("looking")
    expect(page.locator(".notice pre")).to_contain_text("accounts-file")

    (any_deployment.directory / "accounts-file").write_text("restored")
    open_page(page, api, "/runs?status=failed")
    click_element(page, "Retry all that match")
    expect(page.locator("main")).to_contain_text("Whatever succeeded is reused")
    expect(page.locator("main")).to_contain_text("Excluded: 2 runs")
    with page.expect_request(lambda request: request.method == "POST") as retry_request:
        click_element(page, "Retry 1 run", "button")
    expect(page.locator(".title .status")).to_have_text("succeeded")
    expect(page.locator("#live-details")).to_contain_text("restored")
    # Resubmitting the form redirects to the same retry.
    response = api.send_request(
        "POST",
        "/confirm/retry",
        retry_request.value.post_data_buffer,
        **{"Sec-Fetch-Site": "same-origin"},
    )
    assert response.headers["Location"] == f"/runs/{wait_for_run_page(page)}"
    open_page(page, api, "/confirm/retry?status=failed")
    expect(page.locator("h1")).to_have_text("Nothing to retry")


def test_run_page_shows_why_a_run_is_blocked(deployment, page):
    deployment.write_config(do="", extra_toml=CONFIG)
    api = deployment.start_service("coordinator")
    parent_id = deployment.start_run("do", "cx.call('do', 'cx.call(\"approve\")')")
    open_page(page, api)
    expect(page.locator("main")).to_contain_text("do has 1 pending and no worker")
    block_reason = page.locator(".block-reason")
    queued_run_id = deployment.run_cli(
        "queue", "do", "--after", parent_id, "--when", "failure"
    ).stdout.strip()
    for run_id, expected_reason in [
        (queued_run_id, "deferred until do ends, and runs only if that fails"),
        (deployment.start_run("do", "1", "--delay", "2h", "--key", "later"), "delayed for another"),
        (parent_id, "no worker has do"),
    ]:
        open_page(page, api, f"/runs/{run_id}")
        expect(block_reason).to_contain_text(expected_reason)

    assert "Cancel 1 run" in api.send_request("GET", f"/confirm/cancel?family={parent_id}").text
    deployment.start_service("worker", "--no-coordinator")
    expect(block_reason).to_contain_text("waiting, through do, for approve, which is manual")
    for status in ["pending", "running", "waiting", "deferred"]:
        expect(page.locator(f"rect.{status}").first).to_be_attached()
    click_element(page, "Go to that run")
    page.get_by_label("Output").fill('"yes"')
    page.keyboard.press("Enter")
    assert api.wait_for_run(parent_id)["output"] == "yes"

    page.get_by_role("searchbox").fill("later")
    page.keyboard.press("Enter")
    expect(page.locator("tbody tr")).to_have_count(1)
    click_element(page, "Cancel all that match")
    click_element(page, "Cancel 1 run", "button")
    expect(page.locator(".title .status")).to_have_text("cancelled")
    response = api.send_request("GET", "/runs?find=later&until=2999-01-01T00:00")
    assert "status cancelled" in response.text
    open_page(page, api, f"/runs?find={parent_id}")
    assert wait_for_run_page(page) == parent_id


def test_trigger_created_with_uploaded_calendar_fires(any_deployment, page):
    any_deployment.write_config(extra_toml=CONFIG)
    api = any_deployment.start_service("dev")
    open_page(page, api, "/triggers")
    click_element(page, "New trigger")
    with page.expect_download() as download:
        click_element(page, "Download the template")
    assert any_deployment.run_cli("calendar", "check", download.value.path()).stdout == ""
    page.get_by_label("Name").fill("posting")
    activity_select = page.locator("select[name=activity]")
    option_labels = activity_select.locator("option").all_inner_texts()
    assert option_labels == ["add-five", "echo", "play", "retried"]
    activity_select.select_option("echo")
    page.get_by_label("Time zone").fill("Asia/Kolkata")

    def upload_calendar(text):
        file = {"name": "days.csv", "mimeType": "text/csv", "buffer": text.encode()}
        page.get_by_label("Non-working days").set_input_files(file)

    current_holidays = "".join(
        f"{datetime.now(UTC) + timedelta(days=offset):%F},Fair\n" for offset in range(-1, 3)
    )
    upload_calendar(f"Date,Name\n01/02/2099,{HTML_INJECTION}\n{current_holidays}")
    expect(page.locator("#preview")).to_contain_text("set date_order")
    page.get_by_label("Date order").select_option("dmy")
    expect(page.locator(".dates li").last).to_have_text(f"Sun 1 Feb 2099 {HTML_INJECTION}")
    click_element(page, "Save", "button")
    row = page.get_by_role("row", name="posting")
    expect(row).to_contain_text("Non-working day, until")
    [item_id] = any_deployment.push_items("invoices", {"n": 1})
    expect(row).to_contain_text("1 pending")

    click_element(page, "Pause posting", "button")
    click_element(page, "posting")
    upload_calendar("2099-12-25")
    expect(page.locator(".dates li")).to_have_count(1)
    click_element(page, "Save", "button")
    expect(row).to_contain_text("paused")
    assert any_deployment.get_inbox_sizes() == {"invoices": (1, 0)}
    click_element(page, "Resume posting", "button")
    assert any_deployment.run_cli_json("wait", item_id)[0]["output"] == {"n": 1}
    open_page(page, api, f"/runs/{item_id}")
    expect(page.locator("dl")).to_contain_text("posting")


def test_dashboard_requires_token_and_rejects_cross_site_requests(deployment, page):
    api = deployment.start_service("dev", RUNTREE_TOKEN="s3cret")
    open_page(page, api, "/runs?status=failed")
    for token, expected_text in [("guess", "token is incorrect"), ("s3cret", "matches")]:
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        expect(page.locator("main")).to_contain_text(expected_text)
    [cookie] = page.context.cookies()
    assert (cookie["httpOnly"], cookie["sameSite"]) == (True, "Strict")
    assert "s3cret" not in cookie["value"]

    api.token = None
    session_cookie = f"{cookie['name']}={cookie['value']}"
    response = api.send_request("GET", "/", Cookie=session_cookie)
    assert "default-src 'none'" in response.headers["Content-Security-Policy"]
    for invalid_cookie in ["", session_cookie.replace("=1", "=2", 1), session_cookie[:-1]]:
        response = api.send_request("GET", "/runs", Cookie=invalid_cookie)
        assert response.headers["Location"].startswith("/sign-in")
    assert api.send_request("GET", "/v1/runs", Cookie=session_cookie).status == 401
    for headers in [{}, {"Sec-Fetch-Site": "same-site"}, {"Origin": "http://127.0.0.1:1"}]:
        response = api.send_request(
            "POST", "/start", b"activity=echo", Cookie=session_cookie, **headers
        )
        assert response.status == 403
    assert deployment.run_cli_json("list") == []
    for external_url in ["//example.test", "/\\example.test", "https://example.test"]:
        response = api.send_request(
            "GET", f"/sign-in?{urlencode({'next': external_url})}", Cookie=session_cookie
        )
        assert response.headers["Location"] == "/"
    click_element(page, "Sign out", "button")
    expect(page.get_by_label("Token")).to_be_visible()
    assert page.context.cookies() == []


def test_user_text_is_escaped_and_pages_fit_a_narrow_viewport(deployment, page):
    quoted_name = json.dumps(HTML_INJECTION)
    rule_toml = f"[[inbox.{quoted_name}.rule]]\nwhen = 'item.a'\nmove_to = 'invoices'"
    trigger_toml = f"[trigger.{quoted_name}]\ninbox = {quoted_name}\nflow = 'nightly'"
    deployment.write_config(do="", extra_toml=f"{CONFIG}{rule_toml}\n{trigger_toml}")
    api = deployment.start_service("dev", "--name", HTML_INJECTION)
    amqp = deployment.connect_amqp()
    expression = f"print({HTML_INJECTION!r}), raise_error(Exception({HTML_INJECTION!r}))"
    run_id = deployment.run_to_completion("do", expression, "--key", HTML_INJECTION)["id"]
    deployment.push_items(HTML_INJECTION, HTML_INJECTION)
    deployment.run_cli("flow", "run", "nightly", "--single", quoted_name, "--wait")
    amqp.call(HTML_INJECTION, HTML_INJECTION)
    page.set_viewport_size({"width": 360, "height": 700})
    name_query = urlencode({"name": HTML_INJECTION})
    for path in [
        "/",
        "/runs",
        f"/runs/{run_id}",
        f"/confirm/retry?run={run_id}",
        "/rejected",
        "/inboxes",
        "/triggers",
        f"/inbox?{name_query}",
        f"/trigger?{name_query}",
        f"/runs/{HTML_INJECTION[:9]}",
        "/flows",
        "/start",
    ]:
        status = open_page(page, api, path).status
        assert status == (400 if "<" in path else 200), path
        assert path in ("/flows", "/start") or "img src" in page.content(), path
        assert page.locator("img[src=x]").count() == 0, path
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path

    open_page(page, api, f"/inbox?{name_query}")
    page.locator("[name=item]").check()
    page.get_by_label("Move the selected").select_option("invoices")
    click_element(page, "Move", "button")
    expect(page.get_by_role("status")).to_have_text("1 item moved.")
    deployment.write_config(extra_toml=f"[activity.{quoted_name}]\nmanual = true\nexternal = true")
    deployment.run_cli("apply")
    open_page(page, api, "/rejected")
    click_element(page, "Resubmit", "button")
    expect(page.get_by_role("status")).to_contain_text("1 message accepted, and 0 rejected")
    wait_until(
        "the retried message has created a run",
        lambda: deployment.run_cli_json("list", "--activity", HTML_INJECTION),
    )


def test_pagination_shows_every_run_and_child(any_deployment, page):
    api = any_deployment.start_service("dev")
    root_run = api.run_to_completion({"activity": "play", "input": [{"Fan": 70}]})
    for path, next_label, expected_count in [
        ("/runs?activity=add-five&status=succeeded&since=1h", "Older runs", 70),
        (f"/runs/{root_run['id']}", "Next", 71),
    ]:
        open_page(page, api, path)
        run_urls = set()
        while True:
            run_links = page.locator("tbody th a")
            run_urls.update(run_links.evaluate_all("links => links.map(link => link.href)"))
            next_link = page.get_by_role("link", name=next_label)
            if not next_link.count():
                break
            open_page(page, api, next_link.get_attribute("href"))
        assert len(run_urls) == expected_count


def test_failed_flow_items_are_retried_once_and_rejected_messages_can_be_removed(deployment, page):
    deployment.write_config("flow.all.each = 'add-five'")
    api = deployment.start_service("dev")
    flow_id = deployment.run_to_completion("all", [1, "two", 3])["id"]
    open_page(page, api, f"/runs/{flow_id}")
    page.get_by_role("link", name="Retry…").click()
    expect(page.locator("main")).to_contain_text("reused: children, steps and flow items")
    click_element(page, "Retry 1 run", "button")
    retry_id = wait_until(
        "the flow is retried", lambda: api.get_json(f"/v1/runs/{flow_id}")["retried_as"]
    )
    retry_run = api.wait_for_run(retry_id)
    assert retry_run["retry_of"] == flow_id
    assert retry_run["progress"] == {"done": 2, "failed": 1, "total": 3}
    assert len(deployment.run_cli_json("list", "--activity", "add-five")) == 4
    assert deployment.run_cli("flow", "retry", flow_id).stdout.strip() == retry_id

    amqp = deployment.connect_amqp()
    amqp.publish("nothing", 1)
    open_page(page, api)
    expect(page.get_by_role("link", name="1 rejected message")).to_be_visible()
    amqp.publish("other", 2)
    wait_until("both messages are rejected", lambda: amqp.get_queue_depth("rejected") == 2)
    open_page(page, api, "/rejected")
    page.get_by_label("Routing key").select_option("nothing")
    click_element(page, "Remove…", "button")
    expect(page.locator("main")).to_contain_text("routing key nothing will be deleted")
    click_element(page, "Remove", "button")
    expect(page.get_by_role("status")).to_have_text("1 message removed.")
    rejected_messages = deployment.run_cli_json("rejected", "list")
    assert [message["activity"] for message in rejected_messages] == ["other"]
