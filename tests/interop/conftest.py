"""Shared fixtures: runtree deployments, Jaeger and a browser."""

import shutil
import sys
from pathlib import Path

import pytest
from harness import TIMEOUT_SECONDS, Deployment, JaegerClient, ProcessManager, allocate_port
from playwright.sync_api import expect, sync_playwright

LOG_TAIL_CHARACTERS = 4000
# The tests do not use these Jaeger listeners. By default, each binds a fixed port on every
# interface.
UNUSED_JAEGER_LISTENERS = [
    "admin.http.host-port",
    "collector.grpc-server.host-port",
    "collector.http-server.host-port",
    "http-server.host-port",
    "query.grpc-server.host-port",
    "processor.jaeger-binary.server-host-port",
    "processor.jaeger-compact.server-host-port",
    "processor.zipkin-compact.server-host-port",
]


def provide_deployment(directory, embedded):
    """Yields a deployment. Afterwards, kills its processes and prints the end of their log."""
    deployment = Deployment(directory, embedded)
    yield deployment
    deployment.close()
    if deployment.log_path.exists():
        print(deployment.read_log()[-LOG_TAIL_CHARACTERS:])


@pytest.fixture
def deployment(tmp_path):
    """A deployment on RabbitMQ and Redis."""
    yield from provide_deployment(tmp_path, embedded=False)


@pytest.fixture
def embedded_deployment(tmp_path):
    """A deployment on the embedded store."""
    yield from provide_deployment(tmp_path, embedded=True)


@pytest.fixture(params=["servers", "embedded"])
def any_deployment(tmp_path, request):
    """Runs the test twice: on RabbitMQ and Redis, and on the embedded store."""
    yield from provide_deployment(tmp_path, embedded=request.param == "embedded")


@pytest.fixture(scope="session")
def jaeger(tmp_path_factory):
    """A real Jaeger, which receives OTLP over HTTP and gRPC through otlp_relay.py."""
    processes = ProcessManager(tmp_path_factory.mktemp("jaeger") / "log")
    query_port, zipkin_port, http_port, grpc_port = (allocate_port() for _ in range(4))
    ports = {"query.http-server.host-port": query_port, "collector.zipkin.host-port": zipkin_port}
    for flag in UNUSED_JAEGER_LISTENERS:
        ports[flag] = allocate_port()
    flags = [f"--{flag}=127.0.0.1:{port}" for flag, port in ports.items()]
    try:
        processes.start_process(
            "jaeger-all-in-one", "--collector.queue-size=200000", *flags, port=query_port
        )
        relay_script = Path(__file__).with_name("otlp_relay.py")
        addresses = [f"127.0.0.1:{port}" for port in (http_port, zipkin_port, grpc_port)]
        processes.start_process(sys.executable, relay_script, *addresses, port=http_port)
        yield JaegerClient(
            query_port,
            otlp_http_url=f"http://127.0.0.1:{http_port}",
            otlp_grpc_url=f"http://127.0.0.1:{grpc_port}",
        )
    finally:
        processes.close()


@pytest.fixture(scope="module")
def chromium():
    with sync_playwright() as playwright:
        expect.set_options(timeout=TIMEOUT_SECONDS * 1000)
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(chromium):
    """A browser page.

    The test fails on a script error, a dialog, a Content Security Policy violation, or a request
    to a host other than 127.0.0.1.
    """
    page = chromium.new_page()
    violations = []

    def check_console_message(message):
        if "Content Security" in message.text:
            violations.append(message.text)

    def check_request(request):
        if "//127.0.0.1:" not in request.url:
            violations.append(request.url)

    page.set_default_timeout(TIMEOUT_SECONDS * 1000)
    page.on("pageerror", violations.append)
    page.on("dialog", violations.append)
    page.on("console", check_console_message)
    page.on("request", check_request)
    yield page
    page.context.close()
    assert not violations
