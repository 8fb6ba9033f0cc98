"""Submission over AMQP, replies and rejected messages, with pika as the client."""

import json
import math
import signal
import sys
from datetime import UTC, datetime
from pathlib import Path

import msgpack
import pytest
from harness import BINARY_DIRECTORY, REPOSITORY_ROOT, stop_service, wait_until
from pika.exceptions import ChannelClosedByBroker

MSGPACK_PROPERTIES = {"content_type": "application/msgpack"}
ADD_FIVE_ACTIVITY_ID = "5add5add-0000-4000-8000-000000000005"
EDGE_CASE_VALUES = [
    2**64 - 1,
    -(2**63),
    0.1 + 0.2,
    1e-300,
    2.0,
    [],
    {},
    None,
    True,
    "é\0𝄞",
    {"a": [{}]},
]


@pytest.fixture
def api(deployment):
    return deployment.start_service("dev")


@pytest.fixture
def amqp(deployment, api):
    return deployment.connect_amqp()


def test_publish_example_receives_a_reply(deployment):
    deployment.binary = BINARY_DIRECTORY / "runtree"
    example_directory = REPOSITORY_ROOT / "examples/publish"
    api = deployment.start_service("dev", RUNTREE_CONFIG=str(example_directory / "runtree.toml"))
    result = deployment.run_command(sys.executable, example_directory / "publish.py")
    run = json.loads(result.stdout)
    assert (run["status"], run["output"]) == ("succeeded", "charged")
    children = api.get_json(f"/v1/runs/{run['id']}/tree")["children"]
    statuses = [api.wait_for_run(child["id"])["status"] for child in children]
    assert statuses == ["skipped", "succeeded", "succeeded", "succeeded"]


def test_values_round_trip_in_the_encoding_of_the_request(amqp, api):
    run = amqp.call("echo", EDGE_CASE_VALUES, content_type="Application/JSON; charset=utf-8")
    assert repr(run["output"]) == repr(EDGE_CASE_VALUES)
    assert run == api.get_json(f"/v1/runs/{run['id']}")

    amqp.publish(
        "echo",
        msgpack.packb(EDGE_CASE_VALUES),
        reply_to=amqp.reply_queue,
        correlation_id="7",
        **MSGPACK_PROPERTIES,
    )
    _, properties, body = amqp.receive_message(amqp.reply_queue)
    assert (properties.correlation_id, properties.content_type) == ("7", "application/msgpack")
    run = msgpack.unpackb(body)
    assert repr(run["output"]) == repr(EDGE_CASE_VALUES)
    assert run == api.get_json(f"/v1/runs/{run['id']}")

    large_value = "x" * 1_000_000
    assert amqp.call("echo", large_value)["output"] == large_value
    assert amqp.call(ADD_FIVE_ACTIVITY_ID, 1)["output"] == 6


def test_messagepack_without_json_equivalent_is_converted_or_rejected(amqp):
    def call_echo(value):
        body = value if isinstance(value, bytes) else msgpack.packb(value, datetime=True)
        amqp.publish("echo", body, reply_to=amqp.reply_queue, **MSGPACK_PROPERTIES)
        return msgpack.unpackb(amqp.receive_body(amqp.reply_queue))

    datetime_fields = [
        (2027, 1, 2),
        (2027, 1, 2, 3, 4, 5, 600_000),
        (1969, 12, 31, 23, 59, 59, 500_000),
    ]
    timestamps = [datetime(*fields, tzinfo=UTC) for fields in datetime_fields]
    assert call_echo({1: timestamps})["output"] == {
        "1": ["2027-01-02T00:00:00Z", "2027-01-02T03:04:05.6Z", "1969-12-31T23:59:59.5Z"]
    }
    assert call_echo([193, "Á"])["output"] == [193, "Á"]
    assert call_echo(b"\x91" * 99 + b"\x91\xa1a")["status"] == "succeeded"
    for value, expected_error in [
        ([b"\0"], "binary"),
        ([math.nan], "NaN"),
        ({"a": math.inf}, "inf"),
        ({1: 0, "1": 0}, "twice"),
        ({1.5: 0}, "key"),
        (msgpack.ExtType(5, b"a"), "extension type 5"),
        (b"\xa1\xff", "UTF-8"),
        (b"\x01\x02", "more after"),
        (b"\xc1", "malformed"),
        (b"\xdd\xff\xff\xff\xff", "malformed"),
        (b"\x91" * 101 + b"\x01", "100 levels"),
        (b"\x91" * 500_000, "100 levels"),
    ]:
        reply = call_echo(value)
        assert reply["status"] == "rejected", reply
        assert expected_error in reply["error"]["message"], reply


def test_invalid_messages_are_dead_lettered_intact_and_valid_ones_run(deployment, amqp):
    unknown_run_id = "00000000-0000-8000-8000-000000000000"
    # The routing key, the body, the properties and a fragment of the expected reason.
    invalid_messages = [
        ("echo", b"", {}, "empty"),
        ("echo", b'{"a": [1,', {}, "malformed JSON"),
        ("echo", msgpack.packb([1, "abc"])[:-1], MSGPACK_PROPERTIES, "malformed MessagePack"),
        ("echo", msgpack.packb([1]), {}, "set the content type"),
        ("echo", b"<a/>", {"content_type": "text/xml"}, "text/xml"),
        ("echo", b"1", {"content_encoding": "gzip"}, "gzip"),
        ("echo", b" " * (3 << 20) + b"1", {}, "limit of 1048576"),
        ("echo", b"1", {"headers": {"runtree-delay": b"\xff"}}, "not UTF-8"),
        ("echo", b"2", {"headers": {b"\xff": "name"}}, "not UTF-8"),
        ("echo", b"3", {"message_id": b"\xff\xfe"}, "not UTF-8"),
        ("echo", b"4", {"headers": {"long": "x" * 130_000}}, "64 KiB"),
        ("echo", b"1", {"headers": {"runtree-delay": 5}}, "must be text"),
        ("echo", b"1", {"headers": {"runtree-delay": "5"}}, "a duration such as"),
        ("echo", b"1", {"headers": {"runtree-delay": f"{2**64 - 1}s 1000ms"}}, "100 years"),
        ("echo", b"1", {"headers": {"runtree-after": "\x01" * 60_000}}, "runtree-after"),
        ("echo", b"1", {"headers": {"runtree-dealy": "5s"}}, "nearest is `runtree-delay`"),
        ("echo", b"1", {"headers": {"runtree-when": "always"}}, "needs `after`"),
        ("echo", b"1", {"headers": {"runtree-after": unknown_run_id}}, "no run"),
        ("ecko", b"1", {"expiration": "60000", "user_id": "guest"}, "nearest is `echo`"),
        ("specail", b"[]", {}, "unknown activity"),
        ("special", b"[]", {}, "not marked `external`"),
        ("", b"1", {}, "blank"),
        (b"ech\xff", b"1", {}, "`ech?`"),
    ]
    for index, (activity, body, properties, _) in enumerate(invalid_messages):
        amqp.publish(activity, body, **properties)
        amqp.publish("add-five", index, reply_to=amqp.reply_queue, headers={"foreign": b"\xff"})
    outputs = [amqp.receive_reply()["output"] for _ in invalid_messages]
    assert sorted(outputs) == [index + 5 for index in range(len(invalid_messages))]

    wait_until(
        "all invalid messages are rejected",
        lambda: amqp.get_queue_depth("rejected") == len(invalid_messages),
    )
    entries = deployment.run_cli_json("rejected", "list")
    assert len(deployment.run_cli_json("list")) == len(invalid_messages)
    for (activity, body, _, expected_reason), entry in zip(invalid_messages, entries, strict=True):
        method, properties, stored_body = amqp.receive_message(f"{deployment.namespace}.rejected")
        reason = properties.headers["runtree-reason"]
        assert expected_reason in reason, reason
        # A spelling suggestion must not reveal an activity that is not external.
        assert "`special`" not in reason.replace(f"`{activity}`", ""), reason
        assert stored_body == body
        assert properties.expiration is None
        assert (entry["activity"], entry["reason"]) == (method.routing_key, reason)
        rejected_at = properties.headers["runtree-rejected-at"]
        assert entry["rejected_at"] == f"{rejected_at:%FT%TZ}"
        assert 0 <= (datetime.now(UTC) - rejected_at).total_seconds() < 600


def test_rejected_messages_can_be_retried_or_removed(deployment, amqp):
    assert amqp.call("later", 1)["error"]["kind"] == "unknown_activity"
    for activity, body in [("never", 2), ("later", 3), ("other", 4)]:
        amqp.publish(activity, body)
    wait_until("all messages are rejected", lambda: amqp.get_queue_depth("rejected") == 4)
    assert "unknown activity `never`" in deployment.run_cli("rejected", "list").stdout
    assert len(deployment.run_cli_json("rejected", "list", "--limit", "3")) == 3

    (deployment.directory / "runtree.toml").write_text(
        "[activity.later]\ncommand=['cat']\nexternal=true"
    )
    deployment.start_service("worker")
    runs = deployment.run_cli_json("rejected", "retry", "--activity", "later")
    assert [run["input"] for run in runs] == [1, 3]
    assert amqp.receive_reply()["output"] == 1
    result = deployment.run_cli("rejected", "retry", exit_code=2)
    assert "0 accepted, 2 rejected again" in result.stderr

    deployment.run_cli("rejected", "remove", exit_code=2)
    deployment.run_cli("rejected", "remove", "--activity", "never")
    assert [message["body"] for message in deployment.run_cli_json("rejected", "list")] == ["4"]
    deployment.run_cli("rejected", "remove", "--all")
    assert deployment.run_cli_json("rejected", "list") == []


def test_previous_activity_name_follows_the_current_external_flag(deployment):
    activity_id = "5add5add-0000-4000-8000-000000000006"

    def deploy_worker(name, external):
        toml = f"[activity.{name}]\ncommand = ['cat']\nid = '{activity_id}'\nexternal = {external}"
        (deployment.directory / "runtree.toml").write_text(toml)
        return deployment.start_service("worker")

    stop_service(deploy_worker("old", "true"))
    worker = deploy_worker("new", "true")
    amqp = deployment.connect_amqp()
    assert amqp.call("old", 1)["output"] == 1
    stop_service(worker)
    deploy_worker("new", "false")
    assert amqp.call("old", 1)["error"]["kind"] == "not_external"


def test_large_messages_use_bounded_memory_and_large_reply_omits_input(deployment):
    deployment.env["RUNTREE_MAX_PAYLOAD"] = "8MiB"
    api = deployment.start_service("dev")
    amqp = deployment.connect_amqp()
    # The reply encodes 32-bit floats as 64-bit floats, so it would exceed RabbitMQ's message size
    # limit if it included the input.
    floats = [0.5] * 1_000_000
    amqp.publish(
        "echo",
        msgpack.packb(floats, use_single_float=True),
        reply_to=amqp.reply_queue,
        **MSGPACK_PROPERTIES,
    )
    run = msgpack.unpackb(amqp.receive_body(amqp.reply_queue))
    assert run["input"] is None
    assert run["output"] == floats
    stop_service(api)

    # The small messages raise the prefetch count, so the broker could deliver all the large ones at
    # once. The invalid header makes runtree reject the large ones.
    for body in [b"1"] * 5_000 + [b'"%s"' % (b"x" * (1 << 20))] * 400:
        headers = {"runtree-after": "x"} if len(body) > 1 else {}
        amqp.publish("echo", body, headers=headers)
    api = deployment.start_service("coordinator")
    wait_until("all large messages are rejected", lambda: amqp.get_queue_depth("rejected") == 400)
    process_status = Path(f"/proc/{api.process.pid}/status").read_text()
    peak_memory_kib = int(process_status.split("VmHWM:")[1].split()[0])
    assert peak_memory_kib < 330 << 10


def test_idempotency_key_creates_one_run_and_replies_to_each_publisher(deployment, amqp):
    steps = [{"Mark": "ran"}, {"Gate": "barrier"}]
    key_properties = {"message_id": "order-1"}
    for correlation_id in "ab":
        amqp.publish(
            "play",
            steps,
            reply_to=amqp.reply_queue,
            correlation_id=correlation_id,
            **key_properties,
        )
    assert amqp.call("play", [], **key_properties)["error"]["kind"] == "key_conflict"
    deployment.release_barrier("barrier")
    replies = [amqp.receive_message(amqp.reply_queue) for _ in range(2)]
    assert sorted(properties.correlation_id for _, properties, _ in replies) == ["a", "b"]
    late_reply = amqp.call("play", steps, **key_properties)
    assert {json.loads(body)["id"] for _, _, body in replies} == {late_reply["id"]}
    assert deployment.read_event_log() == ["ran"]


def test_idempotency_key_of_deleted_run_returns_removed_status(deployment):
    api = deployment.start_service("dev", RUNTREE_RETENTION="1s")
    amqp = deployment.connect_amqp()
    run = amqp.call("echo", 1, message_id="once")
    wait_until(
        "retention has deleted the run",
        lambda: api.send_request("GET", f"/v1/runs/{run['id']}").status == 404,
    )
    expected = {"id": run["id"], "status": "removed"}
    assert amqp.call("echo", 1, message_id="once") == expected
    assert api.submit_runs([{"activity": "echo", "input": 1, "key": "once"}]) == [expected]


def test_delay_header_after_header_and_direct_reply_to_are_supported(amqp, api):
    run = amqp.call("echo", 1, headers={"runtree-delay": "300ms"})
    created_at = datetime.fromisoformat(run["created_at"])
    started_at = datetime.fromisoformat(run["started_at"])
    assert (started_at - created_at).total_seconds() >= 0.3

    parent = api.submit_runs({"activity": "play", "input": ["Fail"], "delay": "300ms"})
    for when, expected_status in [("Success", "skipped"), ("failure", "succeeded")]:
        run = amqp.call("echo", 1, headers={"runtree-after": parent["id"], "Runtree-When": when})
        assert (run["status"], run["parent"]) == (expected_status, parent["id"])

    replies = []
    direct_reply_queue = "amq.rabbitmq.reply-to"
    amqp.channel.basic_consume(
        direct_reply_queue, lambda *message: replies.append(message), auto_ack=True
    )
    amqp.publish("play", ["Fail"], reply_to=direct_reply_queue)
    wait_until("the reply arrives", lambda: amqp.connection.process_data_events() or replies)
    _, _, _, body = replies[0]
    assert json.loads(body)["error"] == {"kind": "error", "message": "told to fail"}


def test_no_message_is_lost_or_duplicated_when_ingress_is_killed_or_stopped(deployment):
    stop_service(deployment.start_service("worker"))
    amqp = deployment.connect_amqp()
    message_count = 6_000

    def get_pending_count(api, activity):
        entries = api.get_json("/v1/activities")
        return next(entry["pending"] for entry in entries if entry["name"] == activity)

    # SIGKILL can cause a redelivery, which the idempotency key deduplicates. SIGTERM must not cause
    # any redelivery.
    for activity, has_key, signal_number in [
        ("echo", True, signal.SIGKILL),
        ("add-five", False, signal.SIGTERM),
    ]:
        for index in range(message_count):
            amqp.publish(activity, index, message_id=str(index) if has_key else None)
        wait_until(
            "all messages are queued", lambda: amqp.get_queue_depth("submit") == message_count
        )
        for _ in range(3):
            process = deployment.start_service("coordinator").process
            process.send_signal(signal_number)
            process.wait()
        api = deployment.start_service("coordinator")
        wait_until(
            "all messages are accepted",
            lambda api=api, activity=activity: get_pending_count(api, activity) >= message_count,
        )
        stop_service(api)
        assert amqp.get_queue_depth("submit") == amqp.get_queue_depth("rejected") == 0
        inputs = [run["input"] for run in deployment.run_cli_json("list", "--activity", activity)]
        assert sorted(inputs) == list(range(message_count))


def test_messages_stay_in_the_broker_while_the_state_store_is_down(deployment):
    start_redis = deployment.configure_private_server("redis")
    redis = start_redis()
    api = deployment.start_service("dev")
    amqp = deployment.connect_amqp()
    deployment.kill_process(redis)
    for index in range(50):
        amqp.publish("echo", index, reply_to=amqp.reply_queue)
    assert "state store" in api.send_request("GET", "/readyz").json["detail"]
    deployment.kill_process(api.process)
    wait_until("the messages are requeued", lambda: amqp.get_queue_depth("submit") == 50)
    start_redis()
    deployment.start_service("dev")
    assert sorted(amqp.receive_reply()["output"] for _ in range(50)) == list(range(50))


def test_pending_reply_survives_broker_restart_and_worker_kill(deployment):
    start_rabbitmq = deployment.configure_private_server("rabbitmq")
    broker = start_rabbitmq()
    api = deployment.start_service("dev")
    amqp = deployment.connect_amqp()
    amqp.channel.queue_declare("replies", durable=True)
    amqp.publish("play", [{"Mark": "started"}, {"Gate": "barrier"}], reply_to="replies")
    wait_until("the run has started", deployment.read_event_log)
    # Stop RabbitMQ gracefully: a newly declared quorum queue may not survive SIGKILL.
    deployment.run_command(deployment.directory / "rabbitmq/rabbitmqctl", "stop")
    broker.wait()
    wait_until("the service reports that it is not ready", lambda: not api.is_ready())
    assert api.send_request("GET", "/healthz").status == 200
    assert api.send_request("GET", "/metrics").status == 200
    deployment.release_barrier("barrier")
    run = api.wait_for_run(api.get_json("/v1/runs")["runs"][0]["id"])
    deployment.kill_process(api.process)

    start_rabbitmq()
    deployment.start_service("coordinator")
    assert json.loads(deployment.connect_amqp().receive_body("replies")) == run


def test_nacked_reply_is_retried_without_blocking_other_replies(deployment, amqp):
    queue_arguments = {"x-max-length": 1, "x-overflow": "reject-publish"}
    declaration = amqp.channel.queue_declare("", exclusive=True, arguments=queue_arguments)
    full_queue = declaration.method.queue
    amqp.channel.basic_publish("", full_queue, b"filler")
    steps = [{"Gate": "barrier"}]
    key_properties = {"message_id": "order-1"}
    for queue in [full_queue, amqp.reply_queue]:
        amqp.publish("play", steps, reply_to=queue, **key_properties)
    assert amqp.call("play", [], **key_properties)["error"]["kind"] == "key_conflict"
    deployment.release_barrier("barrier")
    run = amqp.receive_reply()
    wait_until("the nack is logged", lambda: "refused a reply" in deployment.read_log())
    assert amqp.receive_body(full_queue) == b"filler"
    assert json.loads(amqp.receive_body(full_queue)) == run
    assert amqp.call("echo", 1)["output"] == 1, "the reply to reply_queue was sent twice"


def test_deleted_exchanges_and_queues_are_redeclared(deployment, amqp):
    for name in ["submit", "rejected"]:
        amqp.channel.exchange_delete(f"{deployment.namespace}.{name}")
        amqp.channel.queue_delete(f"{deployment.namespace}.{name}")

    def has_consumer():
        try:
            channel = amqp.connection.channel()
            declaration = channel.queue_declare(f"{deployment.namespace}.submit", passive=True)
            return declaration.method.consumer_count
        except ChannelClosedByBroker:
            return False

    wait_until("the submit queue has a consumer", has_consumer)
    assert amqp.call("nothing", 1)["status"] == "rejected"
    wait_until("the rejected message is stored", lambda: amqp.get_queue_depth("rejected") == 1)
