"""Simulates a Kubernetes rolling update of coordinators, with the manifest's preStop hook."""

import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import yaml
from harness import REPOSITORY_ROOT, stop_service

# How long a Service may keep routing to a pod after its termination has begun.
ENDPOINT_REMOVAL_SECONDS = 2


def test_coordinator_rollout_fails_no_request(deployment):
    manifest = (REPOSITORY_ROOT / "deploy/kubernetes/coordinator.yaml").read_text()
    deployment_spec = next(yaml.safe_load_all(manifest))["spec"]
    assert deployment_spec["strategy"]["rollingUpdate"]["maxUnavailable"] == 0
    pod_spec = deployment_spec["template"]["spec"]
    [container] = pod_spec["containers"]

    deployment.start_service("worker", "--only", "echo", "--no-coordinator")
    old_coordinator = deployment.start_service(*container["args"])
    endpoints = [old_coordinator]
    is_done = threading.Event()

    def generate_load():
        request_ports = []
        while not is_done.wait(0.01):
            for api in endpoints.copy():
                api.submit_runs({"activity": "echo"})
                request_ports.append(api.port)
        return request_ports

    with ThreadPoolExecutor(1) as executor:
        load_future = executor.submit(generate_load)
        try:
            endpoints.append(deployment.start_service(*container["args"]))
            started_at = time.monotonic()
            threading.Timer(ENDPOINT_REMOVAL_SECONDS, endpoints.remove, [old_coordinator]).start()
            subprocess.run(container["lifecycle"]["preStop"]["exec"]["command"], check=True)
            stop_service(old_coordinator)
            assert time.monotonic() - started_at < pod_spec["terminationGracePeriodSeconds"]
        finally:
            is_done.set()
        request_ports = load_future.result()
    assert len(set(request_ports)) == 2
    assert len(deployment.run_cli_json("list", "--limit", "100000")) == len(request_ports)
