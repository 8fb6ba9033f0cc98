"""File modes, unauthenticated endpoints, connection limits and terminal escapes."""

import http.client
import json
import os
import resource
import selectors
import socket
import stat
import time
from contextlib import ExitStack

import pytest
import yaml
from harness import REPOSITORY_ROOT, HttpClient, allocate_port, wait_until

CONNECTION_COUNT = 1_100
# A descriptor limit of 1,024 allows 512 connections, and three quarters of those may have a request
# in progress.
MAX_REQUESTS = 384
CONTROL_CHARACTERS = "\x7f\x9b\u061c\u200b\u200f\u2028\u202e\u2066\ufeff\U000e0041"
# An emoji with ZWJ, Persian with ZWNJ, and Hebrew.
ORDINARY_TEXT = "👩\u200d💻 می\u200cخواهم שלום"


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def get_store_modes(deployment, directory):
    suffixes = ["db", "db-wal", "db-shm"]
    return [get_mode(directory / f"{deployment.namespace}.{suffix}") for suffix in suffixes]


def start_custom_service(deployment, subcommand, host="127.0.0.1", wrapper=(), umask=-1, **env):
    """Like `Deployment.start_service`, with a custom host, wrapper command or umask."""
    port = allocate_port()
    command = [*wrapper, deployment.binary, subcommand, "--listen", f"{host}:{port}"]
    deployment.start_process(
        *command, port=port, env=deployment.env | env, cwd=deployment.directory, umask=umask
    )
    api = HttpClient(port)
    wait_until("the service is ready", api.is_ready)
    return api


@pytest.mark.parametrize("umask", [0o000, 0o022, 0o277], ids=oct)
def test_new_embedded_store_is_private_under_any_umask(embedded_deployment, umask):
    start_custom_service(embedded_deployment, "dev", umask=umask)
    directory = embedded_deployment.directory / "data"
    assert get_mode(directory) == 0o700
    assert get_store_modes(embedded_deployment, directory) == [0o600] * 3


def test_existing_world_readable_store_is_made_private(embedded_deployment):
    process = embedded_deployment.start_service("dev").process
    run = embedded_deployment.run_to_completion("echo", 1)
    # SIGKILL leaves the -wal and -shm files behind. Release 0.1.0 used the modes 755 and 644.
    embedded_deployment.kill_process(process)
    directory = embedded_deployment.directory / "data"
    directory.chmod(0o755)
    for file in directory.iterdir():
        file.chmod(0o644)
    api = embedded_deployment.start_service("dev")
    assert get_mode(directory) == 0o700
    assert get_store_modes(embedded_deployment, directory) == [0o600] * 3
    assert api.get_json(f"/v1/runs/{run['id']}") == run


@pytest.mark.parametrize("mode, other_files", [(0o755, ["customers.db"]), (0o1777, [])])
def test_shared_data_directory_keeps_its_mode(embedded_deployment, mode, other_files):
    directory = embedded_deployment.directory / "data"
    directory.mkdir()
    directory.chmod(mode)
    for name in other_files:
        (directory / name).touch()
        (directory / name).chmod(0o644)
    embedded_deployment.start_service("dev")
    assert get_mode(directory) == mode
    assert get_store_modes(embedded_deployment, directory) == [0o600] * 3
    assert all(get_mode(directory / name) == 0o644 for name in other_files)


def test_worker_on_non_loopback_address_serves_metrics_only_with_token(any_deployment):
    api = start_custom_service(any_deployment, "worker", host="0.0.0.0")
    assert api.send_request("GET", "/healthz").status == 200
    response = api.send_request("GET", "/metrics")
    assert response.status == 404
    assert "RUNTREE_TOKEN" in response.json["detail"]

    api = start_custom_service(any_deployment, "worker", host="0.0.0.0", RUNTREE_TOKEN="s3cret")
    assert api.send_request("GET", "/metrics").status == 401
    assert HttpClient(api.port, "s3cret").send_request("GET", "/metrics").status == 200
    response = start_custom_service(any_deployment, "worker").send_request("GET", "/metrics")
    assert response.status == 200


def test_compose_file_does_not_publish_redis_port():
    services = yaml.safe_load((REPOSITORY_ROOT / "docker-compose.yml").read_text())["services"]
    assert "ports" not in services["redis"]
    assert "RUNTREE_TOKEN" in services["worker"]["environment"]


def test_reply_to_that_names_an_internal_queue_is_rejected(deployment):
    deployment.write_config(extra_toml="[inbox.orders]")
    deployment.start_service("dev")
    amqp = deployment.connect_amqp()
    names = ["submit", "inbox", "signal", "rejected", "rejected.index", "roots.echo", "children.a"]
    queues = [f"{deployment.namespace}.{name}" for name in [*names, "deferred.1"]]
    for queue in queues:
        amqp.publish("echo", 1, reply_to=queue)
    amqp.publish("orders", 1, exchange="inbox", reply_to=queues[0])
    wait_until(
        "all messages are rejected",
        lambda: amqp.get_queue_depth("rejected") >= len(queues) + 1,
        timeout_seconds=20,
    )

    # Other names in the namespace are allowed.
    amqp.reply_queue = f"{deployment.namespace}.replies"
    amqp.channel.queue_declare(amqp.reply_queue, exclusive=True)
    assert amqp.call("echo", 2)["output"] == 2
    deployment.run_cli("rejected", "retry", exit_code=2)
    reasons = [message["reason"] for message in deployment.run_cli_json("rejected", "list")]
    prefix = "reply_to must not name one of runtree's own queues, got"
    assert sorted(reasons) == sorted(f'{prefix} "{queue}"' for queue in [*queues, queues[0]])
    assert len(deployment.run_cli_json("list")) == 1
    assert deployment.get_inbox_sizes() == {"orders": (0, 0)}


@pytest.fixture
def connect():
    """Yields a function that connects to `port` and sends `request`. Closes its sockets."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, 4_096), hard_limit))
    with ExitStack() as stack:

        def open_connection(port, request):
            address = ("127.0.0.1", port)
            connection = stack.enter_context(socket.create_connection(address, timeout=10))
            connection.sendall(request)
            return connection

        yield open_connection


def start_limited_service(deployment, descriptor_limits):
    """Starts a service with RLIMIT_NOFILE set to `descriptor_limits`, given as SOFT:HARD."""
    deployment.write_config(
        extra_toml="[activity.approve]\nmanual = true\n[activity.copy]\ncommand = ['cat']"
    )
    return start_custom_service(
        deployment, "dev", wrapper=["prlimit", f"--nofile={descriptor_limits}"]
    )


def start_long_polls(deployment, api, connect):
    run_id = deployment.start_run("approve", None)
    request = f"GET /v1/runs/{run_id}?wait=2m HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()
    return run_id, [connect(api.port, request) for _ in range(CONNECTION_COUNT)]


def read_response(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    response.json = json.loads(response.read())
    return response


def assert_service_responds(deployment, api):
    for path in ["/healthz", "/readyz"]:
        started_at = time.monotonic()
        assert api.send_request("GET", path).status == 200
        assert time.monotonic() - started_at < 5
    assert deployment.run_to_completion("copy", 1)["output"] == 1


def test_long_polls_above_the_soft_descriptor_limit_are_all_served(any_deployment, connect):
    api = start_limited_service(any_deployment, "1024:4096")
    run_id, polls = start_long_polls(any_deployment, api, connect)
    assert_service_responds(any_deployment, api)
    any_deployment.run_cli("cancel", run_id)
    assert {read_response(poll).json["status"] for poll in polls} == {"cancelled"}


def test_requests_above_the_limit_get_503_while_probes_succeed(any_deployment, connect):
    api = start_limited_service(any_deployment, "1024:1024")
    run_id, polls = start_long_polls(any_deployment, api, connect)
    with selectors.DefaultSelector() as selector:
        for poll in polls:
            selector.register(poll, selectors.EVENT_READ)
        expected_count = CONNECTION_COUNT - MAX_REQUESTS
        wait_until(
            "the excess requests are rejected",
            lambda: len(selector.select(0)) >= expected_count,
            timeout_seconds=5,
        )
        rejected_polls = {key.fileobj for key, _ in selector.select(0)}
    assert len(rejected_polls) == expected_count
    for response in map(read_response, rejected_polls):
        assert (response.status, response.json["code"]) == (503, "overloaded")
        assert str(MAX_REQUESTS) in response.json["detail"]
        assert response.getheader("Retry-After")
    assert_service_responds(any_deployment, api)

    any_deployment.run_cli("cancel", run_id)
    assert {read_response(poll).status for poll in set(polls) - rejected_polls} == {200}
    assert api.get_json(f"/v1/runs/{run_id}")["status"] == "cancelled"


@pytest.mark.parametrize(
    "request_bytes",
    [b"", b"GET /v1/ru", b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"],
    ids=["silent", "partial", "keep-alive"],
)
def test_idle_connections_block_neither_probes_nor_requests(
    embedded_deployment, connect, request_bytes
):
    api = start_limited_service(embedded_deployment, "1024:1024")
    for _ in range(CONNECTION_COUNT):
        connect(api.port, request_bytes)
    assert_service_responds(embedded_deployment, api)
    assert len(api.get_json("/v1/runs")["runs"]) == 1


def assert_escaped(text):
    assert not set(text) & set(CONTROL_CHARACTERS), ascii(text)


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_control_characters_are_escaped_in_all_output(any_deployment, log_format):
    value = f"{ORDINARY_TEXT} {CONTROL_CHARACTERS}"
    input_json = json.dumps(value, ensure_ascii=False)
    any_deployment.env["RUNTREE_LOG_FORMAT"] = log_format
    any_deployment.write_config(extra_toml="[activity.copy]\ncommand = ['cat']\n[inbox.orders]")
    any_deployment.start_service("dev")
    copy_run_id = any_deployment.run_cli("start", "copy", "--input", input_json).stdout.strip()
    logging_run_id = any_deployment.start_run("play", [{"Say": value}])
    any_deployment.run_cli("wait", copy_run_id, logging_run_id)
    any_deployment.run_cli("inbox", "push", "orders", "--input", input_json)

    for arguments in [
        ("show", copy_run_id),
        ("tree", copy_run_id),
        ("logs", logging_run_id),
        ("inbox", "list", "orders"),
    ]:
        for flags in [(), ("--json",)]:
            output = any_deployment.run_cli(*arguments, *flags).stdout
            assert_escaped(output)
            assert ORDINARY_TEXT in output
    assert_escaped(any_deployment.run_cli("list", "--json").stdout)
    assert any_deployment.run_cli_json("show", copy_run_id)[0]["output"] == value
    assert any_deployment.run_cli_json("tree", copy_run_id)[0]["output"] == value
    output = any_deployment.run_cli("call", "copy", "--input", input_json).stdout
    assert_escaped(output)
    assert json.loads(output) == value

    empty_file = any_deployment.directory / f"{value}.jsonl"
    empty_file.touch()
    assert_escaped(any_deployment.run_cli("start", "copy", "--each", os.fspath(empty_file)).stderr)
    for arguments in [("start", value), ("show", value), ("list", "--limit", value), (value,)]:
        assert_escaped(any_deployment.run_cli(*arguments, exit_code=2).stderr)

    log = any_deployment.read_log()
    assert_escaped(log)
    assert ORDINARY_TEXT in log
    if log_format == "json":
        assert any(value in json.loads(line).values() for line in log.splitlines())

    any_deployment.run_to_completion("play", [{"PanicWith": value}])
    log = any_deployment.read_log()
    assert_escaped(log)
    assert "panicked at" in log
