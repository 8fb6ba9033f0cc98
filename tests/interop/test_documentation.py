"""The commands, files and links in the documentation. Its Rust examples run as doctests."""

import re
import shlex
import shutil
import sys

import pytest
from harness import BINARY_DIRECTORY, REPOSITORY_ROOT, wait_until

PAGES = [
    REPOSITORY_ROOT / "README.md",
    REPOSITORY_ROOT / "examples/README.md",
    *sorted(REPOSITORY_ROOT.glob("docs/*.md")),
]


def get_code_blocks(page, language):
    text = (REPOSITORY_ROOT / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def get_cli_commands(page):
    """Returns the argument list of each shell line on `page` that runs the runtree binary."""
    commands = []
    for line in "".join(get_code_blocks(page, "sh")).splitlines():
        if match := re.match(r"(?:runtree|cargo run(?: --release)? --) (.*)", line):
            commands.append(shlex.split(match[1].removesuffix("&"), comments=True))
    return commands


@pytest.fixture
def docs_deployment(any_deployment):
    """A deployment with the real binary on PATH and a copy of the examples directory."""
    any_deployment.binary = BINARY_DIRECTORY / "runtree"
    any_deployment.env["PATH"] = f"{BINARY_DIRECTORY}:{sys.prefix}/bin:{any_deployment.env['PATH']}"
    shutil.copytree(REPOSITORY_ROOT / "examples", any_deployment.directory / "examples")
    return any_deployment


def test_every_relative_link_and_anchor_resolves():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [
                    re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings
                ]
                assert anchor in anchors, (page, path, anchor)


def test_reference_pages_cover_every_subcommand_and_setting(deployment):
    subcommands = re.findall(r"^  ([a-z]+)  ", deployment.run_cli("--help").stdout, re.MULTILINE)
    cli_reference = (REPOSITORY_ROOT / "docs/command-line.md").read_text()
    assert len(subcommands) > 20
    undocumented = [name for name in subcommands if f"`{name}" not in cli_reference]
    assert undocumented == ["help"]

    source = (REPOSITORY_ROOT / "crates/runtree/src/settings.rs").read_text()
    names_literal = re.search(r"NAMES: .*?= &\[(.*?)\]", source, re.DOTALL)[1]
    setting_names = re.findall(r'"(\w+)"', names_literal)
    settings_reference = (REPOSITORY_ROOT / "docs/settings.md").read_text()
    assert len(setting_names) > 15
    assert all(f"`{name}`" in settings_reference for name in setting_names)


def test_readme_and_example_commands_run_as_written(docs_deployment):
    assert docs_deployment.run_cli(*get_cli_commands("README.md")[0]).stdout == "[6,7,8]\n"
    outputs = []
    for arguments in get_cli_commands("examples/README.md"):
        if arguments[0] == "run":
            # The input of the nightly example includes an item that fails.
            exit_code = 1 if "nightly" in arguments else 0
            outputs.append(docs_deployment.run_cli(*arguments, exit_code=exit_code).stdout)
    assert outputs == ["[6,7,8]\n", "", "21\n"]


def test_documented_shell_and_python_activities_run_as_written(docs_deployment):
    [python_source] = get_code_blocks("docs/python.md", "python")
    [config] = get_code_blocks("docs/python.md", "toml")
    (docs_deployment.directory / "sums.py").write_text(python_source)
    scripts = {
        "readme": get_code_blocks("README.md", "sh")[2],
        "operations": get_code_blocks("docs/command-activities.md", "sh")[0],
        "alert": "",
        "clean-up": "",
    }
    for name, script in scripts.items():
        (docs_deployment.directory / name).write_text(script)
        config += f'[activity.{name}]\ncommand = ["sh", "-e", "{name}"]\n'
    (docs_deployment.directory / "runtree.toml").write_text(config)
    assert docs_deployment.run_cli("run", "total", "--input", "[1, 2]").stdout == "13\n"
    assert docs_deployment.run_cli("run", "readme").stdout == "null\n"
    assert '"output":6' in docs_deployment.run_cli("run", "operations").stdout


def test_flow_trigger_and_calendar_guides_run_as_written(docs_deployment):
    def run_page_commands(page, get_id):
        """Runs the commands of `page`, and replaces each argument ID with `get_id()`."""
        for arguments in get_cli_commands(page):
            docs_deployment.run_cli(
                *(get_id() if argument == "ID" else argument for argument in arguments)
            )

    config = (
        get_code_blocks("docs/flows.md", "toml")[0] + get_code_blocks("docs/triggers.md", "toml")[0]
    )
    scripts = {"post-invoice": "! grep Bad", "check-ledger": "", "send-report": ""}
    for name, script in scripts.items():
        config += f'[activity.{name}]\ncommand = ["sh", "-c", "{script}"]\nexternal = true\n'
    (docs_deployment.directory / "runtree.toml").write_text(config)
    (docs_deployment.directory / "invoices.csv").write_text("customer\nAda\n")
    (docs_deployment.directory / "other.jsonl").write_text('{"customer": "Bad"}\n')
    run_page_commands("docs/calendars.md", None)
    api = docs_deployment.start_service("dev")

    def wait_for_failed_flow():
        path = "/v1/runs?activity=nightly&status=failed"
        failed_runs = wait_until("the flow has failed", lambda: api.get_json(path)["runs"])
        return failed_runs[0]["id"]

    run_page_commands("docs/flows.md", wait_for_failed_flow)
    run_page_commands(
        "docs/triggers.md", lambda: docs_deployment.push_items("invoices", {"amount": 20_000})[0]
    )
    triggers = docs_deployment.run_cli_json("trigger", "list")
    assert [trigger["name"] for trigger in triggers] == ["report"]
