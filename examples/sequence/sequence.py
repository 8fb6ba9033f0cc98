"""A parent that runs children sequentially, and then starts one more without waiting for it."""

import json
import subprocess
import sys


def run_cli(*arguments: str) -> str:
    """Runs a runtree command. Inside an activity, it acts on behalf of the current run."""
    return subprocess.check_output(["runtree", *arguments], text=True).strip()


def main() -> None:
    run_input = json.load(sys.stdin)
    sums: list[int] = []
    for number in range(1, run_input["count"] + 1):
        child_id = run_cli("start", "add-five", "--input", str(number))
        child = json.loads(run_cli("wait", child_id, "--json"))
        if child["status"] == "succeeded":
            sums.append(child["output"])
        else:
            print(f"add-five for {number} ended as {child['status']}", file=sys.stderr)
        run_cli("progress", str(number), str(run_input["count"]))
    run_cli("start", "label", "--input", json.dumps(run_input["text"]))
    print(json.dumps(sums))


main()
