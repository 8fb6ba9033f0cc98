"""Item files, calendars and schedules through the CLI, with workbooks from openpyxl and xlwt."""

import csv
import datetime
import json

import openpyxl
import pytest
import xlwt

CONFIG = """
activity.cat.command = ["cat"]
inbox.in = {}
flow.each-row.each = "cat"
[flow.from-file]
each = "cat"
items = "regions.txt"
encoding = "windows-1252"
delimiter = ":"
columns = ["region", "units"]
skip_rows = [-1]
"""
ROWS = [["Sales"], [], ["region", "units"], ["Umeå", 4], ["South", 6], ["Total", 10]]
EXPECTED_INPUTS = [{"region": "South", "units": "6"}, {"region": "Umeå", "units": "4"}]
COMMANDS = {
    "start": ["start", "cat", "--each"],
    "flow": ["flow", "run", "each-row", "--items"],
    "push": ["inbox", "push", "in", "--each"],
}


@pytest.fixture
def configured_deployment(any_deployment):
    any_deployment.write_config(extra_toml=CONFIG)
    any_deployment.run_cli("apply")
    return any_deployment


def write_table(path, rows):
    if path.suffix == ".xlsx":
        workbook = openpyxl.Workbook()
        for row in rows:
            workbook.active.append(row)
        workbook.save(path)
    elif path.suffix == ".xls":
        workbook = xlwt.Workbook()
        sheet = workbook.add_sheet("Sheet")
        for row_index, row in enumerate(rows):
            for column_index, value in enumerate(row):
                sheet.write(row_index, column_index, value)
        workbook.save(path)
    else:
        with open(path, "w", encoding="utf-16", newline="") as file:
            csv.writer(file, delimiter="\t").writerows(rows)


def list_inputs(deployment):
    inputs = [run["input"] for run in deployment.run_cli_json("list", "--activity", "cat")]
    inputs += [entry["item"] for entry in deployment.run_cli_json("inbox", "list", "in")]
    return sorted(inputs, key=json.dumps)


@pytest.mark.parametrize(
    ("command", "file_name"), [("start", "a.xlsx"), ("flow", "a.xls"), ("push", "a.txt")]
)
def test_each_command_reads_a_table_and_reports_its_columns(
    configured_deployment, command, file_name
):
    write_table(configured_deployment.directory / file_name, ROWS)
    result = configured_deployment.run_cli(*COMMANDS[command], file_name)
    assert f"{file_name}: 2 rows with the columns `region`, `units`; 2 skipped" in result.stderr
    if command == "flow":
        configured_deployment.start_service("worker")
        configured_deployment.run_cli("wait", result.stdout.strip())
    assert list_inputs(configured_deployment) == EXPECTED_INPUTS


def test_invalid_row_at_end_of_file_starts_no_run(configured_deployment):
    lines = ["order,note", *(f"{number},standard" for number in range(30_000)), '7,"12 inch', "8,a"]
    (configured_deployment.directory / "orders.csv").write_text("\n".join(lines))
    write_table(configured_deployment.directory / "sums.xlsx", [["a", "b"], [1, 2], [3, "=B2*2"]])
    for command in COMMANDS.values():
        result = configured_deployment.run_cli(*command, "orders.csv", exit_code=2)
        assert "line 30002:" in result.stderr
        result = configured_deployment.run_cli(*command, "sums.xlsx", exit_code=2)
        assert "cell B3:" in result.stderr
    assert configured_deployment.run_cli_json("list") == list_inputs(configured_deployment) == []


def test_flags_and_flow_settings_control_file_parsing(configured_deployment):
    (configured_deployment.directory / "regions.txt").write_bytes(
        "Umeå:4\nSouth:6\nend\n".encode("cp1252")
    )
    command = ["start", "cat", "--each", "regions.txt"]
    assert "--encoding" in configured_deployment.run_cli(*command, exit_code=2).stderr
    command += ["--encoding", "windows-1252", "--delimiter", ":"]
    assert "--columns" in configured_deployment.run_cli(*command, exit_code=2).stderr
    command += ["--columns", "region,units"]
    assert "--skip-rows" in configured_deployment.run_cli(*command, exit_code=2).stderr
    configured_deployment.run_cli(*command, "--skip-rows", "-1")
    assert list_inputs(configured_deployment) == EXPECTED_INPUTS
    result = configured_deployment.run_cli("start", "cat", "--sheet", "A", exit_code=2)
    assert "--each" in result.stderr

    configured_deployment.start_service("worker")
    flow_id = configured_deployment.run_cli("flow", "run", "from-file", "--wait").stdout.strip()
    assert list_inputs(configured_deployment) == sorted(EXPECTED_INPUTS * 2, key=json.dumps)
    source_run = configured_deployment.run_cli_json("tree", flow_id)[0]["children"][0]
    result = configured_deployment.run_cli("logs", source_run["id"])
    assert "2 rows with the columns" in result.stdout


def test_calendar_workbook_expands_ranges_and_rejects_uncomputed_formula(deployment):
    rows = [["StartDate", "EndDate"], [datetime.date(1960, 1, 1), datetime.date(1960, 1, 2)]]
    write_table(deployment.directory / "days.xlsx", rows)
    assert deployment.run_cli("calendar", "check", "days.xlsx").stdout == "1960-01-01\n1960-01-02\n"
    write_table(deployment.directory / "days.xlsx", [*rows, ["=A2+7"]])
    assert "cell A3" in deployment.run_cli("calendar", "check", "days.xlsx", exit_code=2).stderr
    write_table(
        deployment.directory / "days.xls", [["Date"], ["2027-01-01"], [xlwt.Formula("A2+7")]]
    )
    assert "cell A3" in deployment.run_cli("calendar", "check", "days.xls", exit_code=2).stderr


def test_schedule_uses_the_bundled_time_zone_database(deployment):
    def write_trigger(cron, zone):
        keys = f"activity = 'a'\ncron = '{cron}'\ntimezone = '{zone}'"
        deployment.write_config(a="external = true", extra_toml=f"[trigger.t]\n{keys}")

    # A system time zone database that contains only `localtime`.
    zoneinfo = deployment.directory / "zoneinfo"
    zoneinfo.mkdir()
    header = b"TZif" + bytes(32) + (1).to_bytes(4, "big") + (4).to_bytes(4, "big")
    (zoneinfo / "localtime").write_bytes(header + bytes(6) + b"UTC\0")
    deployment.env["TZDIR"] = str(zoneinfo)
    write_trigger("5/15 22-2 * * FRI-MON", "Asia/Calcutta")
    deployment.run_cli("apply")
    next_time = deployment.run_cli("trigger", "next", "t", "--at", "2027-01-05T12:00").stdout
    assert "2027-01-08T00:05:00+05:30" in next_time
    assert ":00" in deployment.run_cli("trigger", "list").stdout
    for cron, zone, expected_error in [
        ("0 9 * * *", "localtime", "unknown time zone"),
        ("0 9 * * *", "GMT+8", "Etc/GMT-8"),
        ("*/120 * * * *", "UTC", "0 */2 * * *"),
        ("0 0 9 ? * 2-6", "UTC", "MON-FRI"),
    ]:
        write_trigger(cron, zone)
        assert expected_error in deployment.run_cli("apply", exit_code=2).stderr
