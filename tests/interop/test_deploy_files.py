"""The Dockerfile, Compose file and Kubernetes manifests, on images from tests/build-images."""

import json
import os
import subprocess
import sys
from collections import Counter
from itertools import count, islice

import pytest
import yaml
from harness import REPOSITORY_ROOT, AmqpClient, HttpClient, JaegerClient, allocate_port, wait_until

pytestmark = pytest.mark.long
EXAMPLE_IMAGE = "runtree-test-example"
TOKEN = "t0ken"
DOCKER_RUN = ["docker", "run", "--rm", "--pull=never"]


def run_command(*command, env=None, exit_code=0):
    result = subprocess.run(
        command, cwd=REPOSITORY_ROOT, env=env, capture_output=True, text=True, check=False
    )
    assert result.returncode == exit_code, result.stdout + result.stderr
    return result


class ComposeStack:
    """The services of docker-compose.yml, under a unique project name and on free ports."""

    def __init__(self):
        names = ["API", "RABBITMQ", "JAEGER", "OTLP"]
        self.ports = {name: allocate_port() for name in names}
        self.env = os.environ | {f"{name}_PORT": str(port) for name, port in self.ports.items()}
        for image in ["base", "rust", "redis", "rabbitmq", "jaeger", "example"]:
            self.env[f"{image.upper()}_IMAGE"] = f"runtree-test-{image}"
        self.env |= {
            "COMPOSE_PROJECT_NAME": f"runtree-test-{os.getpid()}",
            "RUNTREE_TOKEN": TOKEN,
        }
        self.api = HttpClient(self.ports["API"], TOKEN)
        self.amqp_url = f"amqp://runtree:runtree@127.0.0.1:{self.ports['RABBITMQ']}"

    def run_compose(self, *arguments, **env):
        return run_command("docker-compose", *arguments, env=self.env | env).stdout

    def scale_workers(self, worker_count, *flags, **env):
        self.run_compose(
            "up", "--detach", "--wait", "--scale", f"worker={worker_count}", *flags, **env
        )

    def list_workers(self):
        return self.api.get_json("/v1/workers")

    def get_activity_stats(self):
        return {activity["name"]: activity for activity in self.api.get_json("/v1/activities")}


@pytest.fixture(scope="module")
def stack():
    run_command(REPOSITORY_ROOT / "tests/build-images", sys.executable)
    stack = ComposeStack()
    try:
        stack.scale_workers(1, "--build")
        yield stack
    finally:
        print(stack.run_compose("logs", "--tail=30"))
        stack.run_compose("down", "--volumes", "--timeout=1")


def test_image_runs_as_non_root_and_disallows_the_embedded_store(stack):
    assert run_command(*DOCKER_RUN, "--entrypoint=id", EXAMPLE_IMAGE, "-u").stdout == "10001\n"
    for subcommand in ["worker", "dev"]:
        result = run_command(
            *DOCKER_RUN, "-e", "RUNTREE_DATA=/tmp", EXAMPLE_IMAGE, subcommand, exit_code=2
        )
        assert "RUNTREE_REDIS_URL" in result.stderr
    services = [json.loads(line) for line in stack.run_compose("ps", "--format=json").splitlines()]
    assert [service["Health"] for service in services] == ["healthy"] * 5
    published_ports = [
        port for service in services for port in service["Publishers"] if port["PublishedPort"]
    ]
    assert [port["URL"] for port in published_ports] == ["127.0.0.1"] * 4
    assert 6379 not in [port["TargetPort"] for port in published_ports]
    assert "fault" not in stack.run_compose("exec", "-T", "worker", "runtree", "doctor")


def test_amqp_submission_runs_on_scaled_workers_in_one_trace(stack):
    stack.scale_workers(4)
    env = {"RUNTREE_AMQP_URL": stack.amqp_url}
    order = json.loads(run_command(sys.executable, "examples/publish/publish.py", env=env).stdout)
    assert (order["status"], order["output"]) == ("succeeded", "charged")
    worker_names = [worker["name"] for worker in stack.list_workers()]
    assert len(worker_names) == 4
    assert order["worker"] in worker_names
    spans = JaegerClient(stack.ports["JAEGER"]).wait_for_trace(
        order["trace_id"], send=5, process=4, deferred=2
    )
    assert [span["operationName"] for span in spans if not span["parent"]] == ["send order"]


def test_scaling_and_worker_kill_lose_no_run_under_load(stack):
    stack.scale_workers(1)
    amqp = AmqpClient(stack.amqp_url, "runtree")
    stats_before = stack.get_activity_stats()
    order_numbers = count()

    def publish_orders():
        for number in islice(order_numbers, 300):
            order = {"customer": number}
            amqp.publish("order", order, message_id=f"order-{number}", reply_to=amqp.reply_queue)
        wait_until("there is a backlog", lambda: stack.api.get_json("/v1/backlog")["pending"] > 50)

    publish_orders()
    stack.scale_workers(4)
    publish_orders()
    wait_until(
        "four workers are busy",
        lambda: [worker["busy"] > 0 for worker in stack.list_workers()] == [True] * 4,
    )
    container_id = stack.run_compose("ps", "--quiet", "worker").split()[0]
    run_command("docker", "kill", container_id)
    publish_orders()
    stack.scale_workers(1)
    publish_orders()

    replies = {}
    order_count = next(order_numbers)
    while len(replies) < order_count:
        reply = amqp.receive_reply()
        assert replies.setdefault(reply["key"], reply) == reply
    assert Counter(reply["status"] for reply in replies.values()) == {"succeeded": order_count}
    assert len({reply["worker"] for reply in replies.values()}) >= 3
    assert any(reply["attempt"] > 1 for reply in replies.values())
    wait_until("all runs have ended", lambda: stack.api.get_json("/v1/backlog")["demand"] == 0)
    stats_after = stack.get_activity_stats()
    for name in ["order", "charge", "pack", "send-receipt", "refund"]:
        status = "skipped" if name == "refund" else "succeeded"
        assert stats_after[name][status] - stats_before[name][status] == order_count, name
    assert len(stack.list_workers()) == 1


def test_runs_survive_container_removal_and_empty_token_locks_the_api(stack):
    submitted_run = stack.api.submit_runs({"activity": "add-five", "input": 1, "delay": "5s"})
    stack.run_compose("down")
    stack.scale_workers(1, RUNTREE_TOKEN="")
    assert HttpClient(stack.ports["API"]).send_request("GET", "/v1/runs").status == 401
    output = stack.run_compose("exec", "-T", "worker", "runtree", "wait", submitted_run["id"])
    assert output == "succeeded\n"


def test_manifests_build_and_match_the_endpoints_of_the_image(stack):
    stack.scale_workers(1)
    manifests = run_command("kustomize", "build", "deploy/kubernetes").stdout
    resources = list(yaml.safe_load_all(manifests))
    [scaled_object] = [
        resource["spec"] for resource in resources if resource["kind"] == "ScaledObject"
    ]
    deployment_specs = {
        resource["metadata"]["name"]: resource["spec"]
        for resource in resources
        if resource["kind"] == "Deployment"
    }
    assert "replicas" not in deployment_specs[scaled_object["scaleTargetRef"]["name"]]
    trigger = scaled_object["triggers"][0]["metadata"]
    _, _, metric_path = trigger["url"].partition(":7420")
    assert stack.api.get_json(metric_path)[trigger["valueLocation"]] == 0
    for deployment_spec in deployment_specs.values():
        [container] = deployment_spec["template"]["spec"]["containers"]
        run_command(*DOCKER_RUN, EXAMPLE_IMAGE, *container["args"], "--help")
        for probe in ["startupProbe", "livenessProbe", "readinessProbe"]:
            path = container[probe]["httpGet"]["path"]
            assert HttpClient(stack.ports["API"]).send_request("GET", path).status == 200
