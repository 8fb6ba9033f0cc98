"""Starts real runtree processes and servers, and provides clients for their public interfaces."""

import http.client
import itertools
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pika

REPOSITORY_ROOT = Path(__file__).parents[2]
BINARY_DIRECTORY = REPOSITORY_ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug"
# Far longer than any step of a test. Its only purpose is to turn a hang into a failure.
TIMEOUT_SECONDS = 90
POLL_INTERVAL_SECONDS = 0.03
# Below the kernel's ephemeral range, and separate from the ports of the other test suites.
CANDIDATE_PORTS = itertools.count(random.randrange(30_100, 32_000))
# The `fixture` binary and activities.py append to this file in their working directory.
EVENT_LOG_NAME = "ledger"


def wait_until(description, condition, timeout_seconds=TIMEOUT_SECONDS):
    """Polls `condition` and returns its first truthy result."""
    started_at = time.monotonic()
    while not (result := condition()):
        elapsed_seconds = time.monotonic() - started_at
        assert elapsed_seconds < timeout_seconds, (
            f"timed out after {timeout_seconds} s waiting until {description}"
        )
        time.sleep(POLL_INTERVAL_SECONDS)
    return result


def is_listening(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


def allocate_port():
    return next(port for port in CANDIDATE_PORTS if not is_listening(port))


class ProcessManager:
    """Starts each process in its own process group, and kills those groups in `close`.

    The stdout and stderr of all processes are appended to `log_path`.
    """

    def __init__(self, log_path):
        self.log_path = log_path
        self.processes = []

    def start_process(self, *command, port=None, **popen_options):
        """Starts `command`. If `port` is given, waits until the process listens on it."""
        command = [str(argument) for argument in command]
        with open(self.log_path, "a") as log_file:
            process = subprocess.Popen(
                command, stdout=log_file, stderr=log_file, start_new_session=True, **popen_options
            )
        self.processes.append(process)
        if port:
            wait_until(
                f"{command[0]} listens on port {port}",
                lambda: is_listening(port) or process.poll() is not None,
            )
            assert process.poll() is None, self.read_log()
        return process

    def kill_process(self, process):
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def read_log(self):
        return self.log_path.read_text()

    def close(self):
        for process in self.processes:
            self.kill_process(process)


class HttpClient:
    """A client of one service on loopback. `process` is that service, if a test started it."""

    def __init__(self, port, token=None, process=None):
        self.port = port
        self.token = token
        self.process = process

    def send_request(self, method, path, body=None, **headers):
        """Sends `body`, as JSON unless it is bytes.

        Returns the response, with its body in `text` and, if that is JSON, parsed in `json`.
        """
        if self.token:
            headers.setdefault("Authorization", f"Bearer {self.token}")
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS)
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        connection.close()
        if response.headers.get_content_type().endswith("json"):
            response.json = json.loads(response.text)
        return response

    def get_json(self, path):
        response = self.send_request("GET", path)
        assert response.status == 200, response.text
        return response.json

    def submit_runs(self, body, **headers):
        """Posts one submission or a list of them, and returns the run or the list of runs."""
        response = self.send_request("POST", "/v1/runs", body, **headers)
        assert response.status == 202, response.text
        return response.json

    def wait_for_run(self, run_id):
        """Long-polls a run and returns it after it has ended."""
        # The server must respond before the socket's timeout expires.
        run = self.get_json(f"/v1/runs/{run_id}?wait={TIMEOUT_SECONDS - 10}s")
        assert run["ended_at"], run
        return run

    def run_to_completion(self, submission, **headers):
        """Submits one run and returns it after it has ended."""
        run = self.submit_runs(submission, **headers)
        return self.wait_for_run(run["id"])

    def is_ready(self):
        return self.send_request("GET", "/readyz").status == 200


class AmqpClient:
    """Publishes to the exchanges of one namespace, and has an exclusive queue for replies."""

    def __init__(self, url, namespace):
        self.connection = pika.BlockingConnection(pika.URLParameters(url))
        self.channel = self.connection.channel()
        self.namespace = namespace
        self.reply_queue = self.channel.queue_declare("", exclusive=True).method.queue

    def publish(self, routing_key, body, exchange="submit", **properties):
        """Publishes `body`, as JSON unless it is bytes, to the exchange NAMESPACE.`exchange`."""
        if not isinstance(body, bytes):
            body = json.dumps(body).encode()
        properties = pika.BasicProperties(**properties)
        self.channel.basic_publish(f"{self.namespace}.{exchange}", routing_key, body, properties)

    def receive_message(self, queue):
        """Waits for a message, acknowledges it, and returns `(method, properties, body)`."""

        def poll_queue():
            method, properties, body = self.channel.basic_get(queue, auto_ack=True)
            return (method, properties, body) if method else None

        return wait_until(f"queue {queue} has a message", poll_queue)

    def receive_body(self, queue):
        _, _, body = self.receive_message(queue)
        return body

    def receive_reply(self):
        return json.loads(self.receive_body(self.reply_queue))

    def call(self, routing_key, body, **properties):
        """Publishes a request and returns the next reply, parsed as JSON."""
        self.publish(routing_key, body, reply_to=self.reply_queue, **properties)
        return self.receive_reply()

    def get_queue_depth(self, name):
        """Returns the number of ready messages in the queue NAMESPACE.`name`."""
        declaration = self.channel.queue_declare(f"{self.namespace}.{name}", passive=True)
        return declaration.method.message_count


class Deployment(ProcessManager):
    """An isolated runtree deployment: a working directory, a unique namespace and its processes.

    It uses the RabbitMQ and Redis that tests/run starts, or the embedded store if `embedded` is
    true. `binary` defaults to `fixture`, which is the CLI with the activities of tests/src.
    """

    def __init__(self, directory, embedded=False):
        super().__init__(directory / "log")
        self.directory = directory
        self.binary = BINARY_DIRECTORY / "fixture"
        self.namespace = f"test{random.getrandbits(32)}"
        self.env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("RUNTREE", "OTEL"))
        }
        self.env["RUNTREE_NAMESPACE"] = self.namespace
        self.env["PYTHONPATH"] = str(REPOSITORY_ROOT / "sdk/python")
        self.env["PYTHONDONTWRITEBYTECODE"] = "1"
        if embedded:
            self.env["RUNTREE_DATA"] = str(directory / "data")
        else:
            self.env["RUNTREE_REDIS_URL"] = os.environ["TEST_REDIS_URL"]
            self.env["RUNTREE_AMQP_URL"] = os.environ["TEST_AMQP_URL"]

    def run_command(self, *command, exit_code=0, **env):
        """Runs `command` with the additional variables `env`, and asserts its exit code."""
        result = subprocess.run(
            command,
            env=self.env | env,
            cwd=self.directory,
            check=False,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
        assert result.returncode == exit_code, result.stdout + result.stderr
        return result

    def run_cli(self, *arguments, **options):
        """Runs `binary`. Accepts the keyword arguments of `run_command`."""
        return self.run_command(self.binary, *arguments, **options)

    def run_cli_json(self, *arguments, **options):
        """Runs `binary` with --json, and returns a list with the value of each output line."""
        output = self.run_cli(*arguments, "--json", **options).stdout
        return [json.loads(line) for line in output.splitlines()]

    def start_run(self, activity, input_value, *flags):
        """Submits a run through the CLI and returns its id."""
        result = self.run_cli("start", activity, "--input", json.dumps(input_value), *flags)
        return result.stdout.strip()

    def run_to_completion(self, activity, input_value, *flags):
        """Submits a run through the CLI and returns it after it has ended."""
        run_id = self.start_run(activity, input_value, *flags)
        return self.run_cli_json("wait", run_id)[0]

    def write_config(self, extra_toml="", **activities):
        """Writes runtree.toml, which ends with `extra_toml`.

        Each keyword defines that activity of activities.py. Its value holds additional TOML keys.
        """
        command = json.dumps([sys.executable, str(REPOSITORY_ROOT / "tests/interop/activities.py")])
        tables = [
            f"[activity.{name}]\ncommand = {command}\n{keys}\n" for name, keys in activities.items()
        ]
        (self.directory / "runtree.toml").write_text("".join(tables) + extra_toml)

    def start_service(self, *arguments, **env):
        """Starts `binary` on a free port, waits until it is ready, and returns its `HttpClient`."""
        port = allocate_port()
        env = self.env | env
        command = [self.binary, *arguments, "--listen", f"127.0.0.1:{port}"]
        process = self.start_process(*command, port=port, env=env, cwd=self.directory)
        api = HttpClient(port, env.get("RUNTREE_TOKEN"), process)
        wait_until("the service is ready", api.is_ready)
        return api

    def push_items(self, inbox, *items):
        """Pushes `items` through the CLI and returns their ids."""
        lines = "".join(json.dumps(item) + "\n" for item in items)
        (self.directory / "items.jsonl").write_text(lines)
        return self.run_cli("inbox", "push", inbox, "--each", "items.jsonl").stdout.split()

    def get_inbox_sizes(self):
        """Maps each inbox name to `(pending item count, dead-lettered item count)`."""
        inboxes = self.run_cli_json("inbox", "list")
        return {inbox["name"]: (inbox["held"], inbox["aside"]) for inbox in inboxes}

    def connect_amqp(self):
        return AmqpClient(self.env["RUNTREE_AMQP_URL"], self.namespace)

    def release_barrier(self, name):
        """Creates the file that a `Gate` step or `wait_for_barrier` in activities.py polls for."""
        (self.directory / name).touch()

    def read_event_log(self):
        """Returns the events from `Mark` steps and from `record_event` in activities.py."""
        path = self.directory / EVENT_LOG_NAME
        return path.read_text().split() if path.exists() else []

    def configure_private_server(self, server_type, *redis_arguments):
        """Points this deployment at its own "redis" or "rabbitmq" server.

        Returns a function that starts the server and returns its process. A later call restarts
        the server with the same port and data.
        """
        port = allocate_port()
        if server_type == "rabbitmq":
            self.env["RUNTREE_AMQP_URL"] = f"amqp://127.0.0.1:{port}"
            epmd_port = allocate_port()
            distribution_port = allocate_port()
            arguments = [epmd_port, distribution_port]
        else:
            self.env["RUNTREE_REDIS_URL"] = f"redis://127.0.0.1:{port}"
            arguments = redis_arguments
        script = REPOSITORY_ROOT / "tests/server"
        command = [script, server_type, self.directory / server_type, port, *arguments]
        return lambda: self.start_process(*command, port=port)


def stop_service(service):
    """Sends SIGTERM to a service from `Deployment.start_service`, and asserts a clean exit."""
    service.process.terminate()
    assert service.process.wait(TIMEOUT_SECONDS) == 0


class JaegerClient(HttpClient):
    """A client of Jaeger's query API. The OTLP URLs are the endpoints that export to it."""

    def __init__(self, port, otlp_http_url=None, otlp_grpc_url=None):
        super().__init__(port)
        self.otlp_http_url = otlp_http_url
        self.otlp_grpc_url = otlp_grpc_url

    def get_spans(self, trace_id):
        """Returns the stored spans, each with `tags` as a dict and its parent's id in `parent`."""
        response = self.send_request("GET", f"/api/traces/{trace_id}")
        spans = response.json["data"][0]["spans"] if response.status == 200 else []
        for span in spans:
            span["tags"] = {tag["key"]: tag["value"] for tag in span["tags"]}
            span["parent"] = next((reference["spanID"] for reference in span["references"]), None)
        return spans

    def wait_for_trace(self, trace_id, root_span_id=None, **min_counts):
        """Waits until the trace is complete, and returns its spans.

        It is complete when the parent of each span is another span or `root_span_id`, and each
        operation (the first word of a span name) has at least the span count in `min_counts`.
        """
        spans = []

        def is_complete():
            nonlocal spans
            spans = self.get_spans(trace_id)
            span_ids = {span["spanID"] for span in spans} | {root_span_id}
            operations = [span["operationName"].split()[0] for span in spans]
            has_min_counts = all(
                operations.count(operation) >= count for operation, count in min_counts.items()
            )
            return spans and has_min_counts and all(span["parent"] in span_ids for span in spans)

        try:
            wait_until(f"trace {trace_id} is complete", is_complete)
        finally:
            # pytest shows this output if the test fails.
            for span in spans[:50]:
                print(span["operationName"], span["spanID"], span["parent"])
        return spans
