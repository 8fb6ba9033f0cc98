"""Each documented size limit: at, just above and far above it, with bounded memory and CPU time."""

import json
import sys
import zipfile
from datetime import date, timedelta

import pytest
import xlwt

# Bounds for a debug build. CPU time is measured so that other load on the machine has no effect.
MAX_RSS_BYTES = 400 << 20
MAX_CPU_SECONDS = 30
# Prints a command's exit code and peak RSS in KiB. It runs in a small intermediate process, because
# a child's peak RSS starts at that of its parent.
MEASURE_SCRIPT = """import resource, subprocess, sys
code = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(code, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def run_cli_with_limits(deployment, *arguments):
    """Runs the CLI and returns its exit code and stderr. Asserts the bound MAX_RSS_BYTES."""
    # The address space limit only stops unbounded growth: the allocator reserves far more than it
    # uses.
    prlimit_command = ["prlimit", f"--cpu={MAX_CPU_SECONDS}", f"--as={4 << 30}"]
    result = deployment.run_command(
        sys.executable, "-c", MEASURE_SCRIPT, *prlimit_command, deployment.binary, *arguments
    )
    exit_code, peak_rss_kib = map(int, result.stdout.split())
    assert peak_rss_kib << 10 < MAX_RSS_BYTES, arguments
    return exit_code, result.stderr


def build_json_string(size):
    return json.dumps("x" * (size - 2))


def build_calendar(date_count):
    return "".join(f"{date(2000, 1, 1) + timedelta(offset)}\n" for offset in range(date_count))


def build_flow_options(size):
    return f'{{"a":{build_json_string(size - 6)}}}'


def build_long_rule(size):
    condition = f"item == {build_json_string(size - 8)}"
    return f"inbox.b = {{}}\ninbox.a.rule = [{{ when = '{condition}', move_to = 'b' }}]"


def build_rule_list(rule_count):
    return "inbox.b = {}\n" + "[[inbox.a.rule]]\nwhen = 'true'\nmove_to = 'b'\n" * rule_count


START_ARGUMENTS = ["start", "echo", "--input", "@file"]
APPLY_ARGUMENTS = ["apply", "--config", "file"]
# Each entry holds the limit, a function from a size to the content of `file`, the CLI arguments (or
# a function from a size to them), and a fragment of the expected error.
LIMITS = {
    "input": (1 << 20, build_json_string, START_ARGUMENTS, "limit"),
    "nesting": (100, lambda depth: "[" * depth + "]" * depth, START_ARGUMENTS, "100 levels"),
    "row": (
        1 << 20,
        lambda size: "a\n" + "x" * (size - 8),
        ["start", "echo", "--each", "file"],
        "limit",
    ),
    "item": (1 << 20, build_json_string, ["inbox", "push", "in", "--input", "@file"], "limit"),
    "name": (128, lambda size: f"activity.{'x' * size}.manual = true", APPLY_ARGUMENTS, "128"),
    "key": (512, lambda _: "", lambda size: ["start", "echo", "--key", "x" * size], "512"),
    "options": (
        16 << 10,
        build_flow_options,
        ["flow", "run", "all", "--single", "1", "--options", "@file"],
        "limit",
    ),
    "rule": (4 << 10, build_long_rule, APPLY_ARGUMENTS, "limit"),
    "rules": (100, build_rule_list, APPLY_ARGUMENTS, "100"),
    "dates": (10_000, build_calendar, ["calendar", "check", "file"], "limit"),
}


@pytest.mark.parametrize("limit_name", LIMITS)
def test_maximum_size_is_accepted_and_larger_sizes_are_rejected(deployment, limit_name):
    limit, build_content, arguments, expected_error = LIMITS[limit_name]
    (deployment.directory / "runtree.toml").write_text(
        "inbox.in = {}\nflow.all.each = 'cat'\nactivity.cat.command = ['cat']"
    )
    deployment.run_cli("apply")
    for size in [limit, limit + 1, limit * 100]:
        (deployment.directory / "file").write_text(build_content(size))
        cli_arguments = arguments(size) if callable(arguments) else arguments
        exit_code, stderr = run_cli_with_limits(deployment, *cli_arguments)
        if size == limit:
            assert exit_code == 0, (size, stderr[:999])
        else:
            assert exit_code == 2, (size, stderr[:999])
            assert expected_error in stderr, (size, stderr[:999])


def test_unbounded_files_and_outputs_are_rejected(deployment):
    (deployment.directory / "runtree.toml").write_text("activity.yes.command = ['yes']")
    (deployment.directory / "zero.csv").symlink_to("/dev/zero")
    (deployment.directory / "zero.jsonl").symlink_to("/dev/zero")
    with zipfile.ZipFile(deployment.directory / "bomb.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/workbook.xml", " " * (200 << 20))
    for arguments in [
        ["start", "echo", "--input", "@/dev/zero"],
        ["start", "echo", "--each", "zero.csv"],
        ["start", "echo", "--each", "zero.jsonl"],
        ["calendar", "check", "zero.csv"],
        ["calendar", "check", "bomb.xlsx"],
        ["run", "yes"],
    ]:
        exit_code, stderr = run_cli_with_limits(deployment, *arguments)
        assert exit_code == (1 if "run" in arguments else 2), (arguments, stderr[:999])
        assert "limit" in stderr, (arguments, stderr[:999])


def test_workbooks_that_expand_beyond_the_limits_are_rejected(deployment):
    with (
        zipfile.ZipFile(
            deployment.directory / "bomb.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1
        ) as archive,
        archive.open("xl/worksheets/sheet1.xml", "w") as part,
    ):
        for _ in range(513):
            part.write(b"<c/>" * (1 << 18))
    shared_string_workbook = xlwt.Workbook()
    sheet = shared_string_workbook.add_sheet("Sheet")
    long_text = "é" * 32_000
    for row in range(60_000):
        sheet.write(row, 0, long_text)
    shared_string_workbook.save(deployment.directory / "strings.xls")
    sparse_workbook = xlwt.Workbook()
    sheet = sparse_workbook.add_sheet("Sheet")
    sheet.write(0, 0, "a")
    sheet.write(65_535, 255, "b")
    sparse_workbook.save(deployment.directory / "area.xls")
    for name in ["bomb.xlsx", "strings.xls", "area.xls"]:
        for command in [["start", "echo", "--each"], ["calendar", "check"]]:
            exit_code, stderr = run_cli_with_limits(deployment, *command, name)
            assert exit_code == 2, (name, stderr[:999])
            assert "limit" in stderr, (name, stderr[:999])


def test_log_lines_and_parameters_are_capped(deployment):
    script = "yes a line | head -c 100M >&2"
    (deployment.directory / "runtree.toml").write_text(
        f"activity.flood.command = ['sh', '-c', '{script}']"
    )
    assert run_cli_with_limits(deployment, "run", "flood")[0] == 0
    [run] = deployment.run_cli_json("list")
    log = deployment.run_cli("logs", run["id"]).stdout
    assert "lines were dropped here" in log
    assert len(log.splitlines()) < 12_000
    (deployment.directory / "file").write_text(build_json_string(100 << 10))
    exit_codes = [
        run_cli_with_limits(deployment, "params", "set", key, "@file", "--run", run["id"])[0]
        for key in "abc"
    ]
    assert exit_codes == [0, 0, 2]
