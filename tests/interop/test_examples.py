"""The examples as users run them. examples/tests has more tests of those written in Rust."""

import re
import shlex
import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

from harness import BINARY_DIRECTORY, REPOSITORY_ROOT, stop_service, wait_until


def use_example(deployment, example):
    deployment.binary = BINARY_DIRECTORY / "runtree"
    deployment.env["RUNTREE_CONFIG"] = str(REPOSITORY_ROOT / "examples" / example / "runtree.toml")


def test_order_example_charges_after_approval_and_refunds_on_failure_or_cancel(any_deployment):
    use_example(any_deployment, "order")
    any_deployment.env["BANK_DB"] = str(any_deployment.directory / "bank.db")
    api = any_deployment.start_service("dev")

    def get_children(order_id, activity):
        tree = api.get_json(f"/v1/runs/{order_id}/tree")
        return [child for child in tree["children"] if child["activity"] == activity]

    def wait_for_approval_request(order_id):
        approvals = wait_until(
            "the order requests approval", lambda: get_children(order_id, "approve")
        )
        return approvals[0]["id"]

    def submit_order(customer, **fields):
        """Returns the ids of the order's run and of its `approve` child."""
        order_id = any_deployment.start_run("order", {"customer": customer, "cents": 100, **fields})
        return order_id, wait_for_approval_request(order_id)

    def wait_for_order(order_id):
        """Waits for the order and its refunds. Returns its status, output and payment states."""
        run = api.wait_for_run(order_id)
        for refund in get_children(order_id, "refund"):
            api.wait_for_run(refund["id"])
        with closing(sqlite3.connect(any_deployment.env["BANK_DB"])) as bank:
            payments = bank.execute(
                "SELECT state FROM payments WHERE id = ?", [order_id]
            ).fetchall()
        return run["status"], run["output"], payments

    shipped_id, approval_id = submit_order("Ada")
    declined_id = any_deployment.start_run("order", {"customer": "Ada", "cents": 1})
    stop_service(api)
    api = any_deployment.start_service("dev")
    assert api.get_json(f"/v1/runs/{declined_id}")["awaits"] == "limit"
    result = any_deployment.run_cli("complete", approval_id, "--output", "true")
    assert result.stdout == "succeeded\n"
    assert wait_for_order(shipped_id) == ("succeeded", "shipped", [("charged",)])
    assert len(get_children(shipped_id, "approve")) == 1
    ship_run = get_children(shipped_id, "ship")[0]
    assert "paid 100 cents" in any_deployment.run_cli("logs", ship_run["id"]).stdout

    approval_id = wait_for_approval_request(declined_id)
    api.send_request("POST", f"/v1/runs/{approval_id}/complete", {"output": False})
    assert wait_for_order(declined_id) == ("succeeded", "declined", [])

    sold_out_id, approval_id = submit_order("Bo", sold_out=True)
    any_deployment.run_cli("complete", approval_id, "--output", "true")
    assert wait_for_order(sold_out_id) == ("failed", None, [("refunded",)])

    slow_id, approval_id = submit_order("Cy", seconds=600)
    any_deployment.run_cli("complete", approval_id, "--output", "true")
    wait_until("the order has a `ship` child", lambda: get_children(slow_id, "ship"))
    any_deployment.run_cli("cancel", slow_id)
    assert wait_for_order(slow_id) == ("cancelled", None, [("refunded",)])

    unapproved_id, approval_id = submit_order("Dee")
    any_deployment.run_cli("cancel", unapproved_id)
    assert wait_for_order(unapproved_id) == ("cancelled", None, [])
    assert api.wait_for_run(approval_id)["status"] == "cancelled"


def query_loans(deployment, sql):
    with closing(sqlite3.connect(deployment.directory / "loans.db")) as database, database:
        return database.execute(sql).fetchall()


def test_loan_guide_shows_the_example_and_its_commands_pay_a_loan(any_deployment):
    guide = (REPOSITORY_ROOT / "docs/long-running-work.md").read_text()
    source = (REPOSITORY_ROOT / "examples/loan/process.rs").read_text()
    listing, commands = re.findall(r"^```\S+\n(.*?)^```", guide, re.MULTILINE | re.DOTALL)[:2]
    for paragraph in listing.split("\n\n"):
        assert paragraph in source

    any_deployment.binary = BINARY_DIRECTORY / "loan"
    api = any_deployment.start_service("dev")
    results = [any_deployment.run_cli(*shlex.split(line)[1:]) for line in commands.splitlines()]
    assert api.wait_for_run(results[0].stdout.strip())["output"] == "paid"
    assert query_loans(any_deployment, "SELECT * FROM payouts") == [("L1", 120000)]


def test_loan_example_is_retried_and_resumed_as_its_readme_says(any_deployment):
    any_deployment.binary = BINARY_DIRECTORY / "loan"
    api = any_deployment.start_service("dev")
    query_loans(any_deployment, "INSERT INTO faults VALUES ('outage', 'check-credit', 'L1')")
    loan = {"id": "L1", "customer": "Ada", "cents": 120000}
    failed_id = any_deployment.start_run("loan", loan, "--key", "L1")
    assert api.wait_for_run(failed_id)["status"] == "failed"
    query_loans(any_deployment, "DELETE FROM faults")
    retry_id = any_deployment.run_cli("retry", failed_id).stdout.strip()
    any_deployment.run_cli("signal", "send", failed_id, "decision", "--input", "true")

    def get_retry():
        return api.get_json(f"/v1/runs/{retry_id}")

    wait_until(
        "the loan waits for the webhook",
        lambda: (get_retry()["waiting_for"] or {}).get("signals") == ["settled"],
    )
    stop_service(api)
    api = any_deployment.start_service("dev", LOAN_CURRENCY="EUR")
    assert get_retry()["suspended"]
    response = api.send_request("POST", "/v1/activities/loan/keys/L1/signals/settled", "T-17")
    assert response.status < 300, response.text
    wait_until("the loan is blocked", lambda: get_retry()["awaits"] == "replay_mismatch")
    any_deployment.run_cli("resume", retry_id, "--match-by-order")
    assert api.wait_for_run(retry_id)["output"] == "paid"
    assert query_loans(any_deployment, "SELECT activity FROM requests ORDER BY 1") == [
        ("check-credit",),
        ("check-identity",),
        ("open-account",),
        ("pay-out",),
        ("reserve-funds",),
    ]


def test_nightly_example_posts_invoices_from_a_file(any_deployment):
    use_example(any_deployment, "nightly")
    api = any_deployment.start_service("dev")
    result = any_deployment.run_cli("flow", "run", "nightly", "--wait", exit_code=1)
    flow_id = result.stdout.strip()
    assert "1 of 5 items failed" in result.stderr
    assert any_deployment.run_cli("flow", "progress", flow_id).stdout == "4 1 5\n"
    assert "invalid literal" in any_deployment.run_cli("flow", "failed", flow_id).stdout
    [report] = api.get_json("/v1/runs?activity=send-report")["runs"]
    assert api.wait_for_run(report["id"])["output"] == "failed: 4 posted, 1 failed"
    invoice_runs = any_deployment.run_cli_json("list", "--activity", "post-invoice")
    assert "12.00 EUR" in [run["output"] for run in invoice_runs]
    wait_until(
        "the sessions are closed", lambda: any_deployment.read_log().count("session posted") == 4
    )

    skipped_result = any_deployment.run_cli(
        "flow", "run", "nightly", "--options", '{"ledger": "shut"}', "--wait"
    )
    assert api.wait_for_run(skipped_result.stdout.strip())["status"] == "skipped"


def test_tenants_example_resolves_the_tax_activity_by_scope(any_deployment):
    use_example(any_deployment, "tenants")
    assert any_deployment.run_cli("apply").stdout.count("+ ") == 4
    for scope, expected_tax in [("acme/eu/fr", "21"), ("acme/us", "7"), ("other", "0")]:
        result = any_deployment.run_cli("run", "quote", "--scope", scope)
        assert result.stdout.strip() == expected_tax
    resolution = any_deployment.run_cli_json("activities", "tax", "--scope", "acme/us")
    assert resolution == [{"name": "acme/tax", "absent": ["acme/us/tax"]}]
    visible_activities = any_deployment.run_cli_json("activities", "--scope", "acme/eu")
    assert [activity["name"] for activity in visible_activities] == ["acme/eu/tax", "quote"]


def test_invoices_example_routes_large_items_to_review_and_skips_holidays(any_deployment):
    example_directory = shutil.copytree(
        REPOSITORY_ROOT / "examples/invoices", any_deployment.directory / "invoices"
    )
    any_deployment.binary = BINARY_DIRECTORY / "runtree"
    config_path = example_directory / "runtree.toml"
    any_deployment.env["RUNTREE_CONFIG"] = str(config_path)
    api = any_deployment.start_service("dev")
    arguments = ["trigger", "next", "invoices", "--at", "2027-01-26T10:00"]
    assert any_deployment.run_cli(*arguments).stdout == "2027-01-27T00:00:00+05:30\n"

    # Make today a holiday and later a working day, so that the test passes on any date.
    today = datetime.now(UTC)
    holidays = "".join(f"{today + timedelta(days=offset):%d %B %Y}\n" for offset in range(-1, 3))
    (example_directory / "holidays.csv").write_text(holidays)
    config_path.write_text(config_path.read_text().replace('["sat", "sun"]', "[]"))
    any_deployment.run_cli("apply")
    push_result = any_deployment.run_cli(
        "inbox", "push", "invoices", "--each", example_directory / "invoices.jsonl"
    )
    assert "1 routed to `review`" in push_result.stderr
    api.wait_for_run(any_deployment.start_run("post-invoice", {"customer": "by hand", "amount": 1}))
    assert any_deployment.get_inbox_sizes() == {"invoices": (2, 0), "review": (1, 0)}

    (example_directory / "holidays.csv").write_text("Date\n")
    any_deployment.run_cli("apply")
    wait_until(
        "the trigger has consumed the items",
        lambda: any_deployment.get_inbox_sizes()["invoices"] == (0, 0),
    )
    ada_id, large_id, cy_id = push_result.stdout.split()
    outputs = [api.wait_for_run(item_id)["output"] for item_id in (ada_id, cy_id)]
    assert outputs == ["posted 1200 for Ada", "posted 80 for Cy"]
    review_items = any_deployment.run_cli_json("inbox", "list", "review")
    assert [item["id"] for item in review_items] == [large_id]
    any_deployment.run_cli("inbox", "move", "review", "invoices", large_id, "--skip-rules")
    wait_until(
        "the trigger has consumed the moved item",
        lambda: any_deployment.get_inbox_sizes() == {"invoices": (0, 0), "review": (0, 0)},
    )
    assert api.wait_for_run(large_id)["output"] == "posted 25000 for Bo"
