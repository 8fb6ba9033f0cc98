"""No published or rejected message is lost to a `delivery-limit` policy."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import stop_service, wait_until
from pika.exceptions import ChannelClosedByBroker

DELIVERY_LIMIT = 5
# Enough reads to exceed the limit if each one counted as a delivery.
READ_COUNT = DELIVERY_LIMIT + 3


@pytest.fixture(autouse=True)
def delivery_limit_policy(deployment):
    rabbitmqctl = os.environ["TEST_RABBITMQCTL"]
    name = deployment.namespace
    policy = json.dumps({"delivery-limit": DELIVERY_LIMIT})
    deployment.run_command(
        rabbitmqctl, "set_policy", "--apply-to", "queues", name, rf"^{name}\.", policy
    )
    yield
    deployment.run_command(rabbitmqctl, "clear_policy", name)


def list_rejected_bodies(deployment, *flags):
    return [int(message["body"]) for message in deployment.run_cli_json("rejected", "list", *flags)]


def get_pending_count(api):
    return api.get_json("/v1/backlog")["pending"]


def test_listing_rejected_messages_does_not_redeliver_them(deployment):
    api = deployment.start_service("dev")
    amqp = deployment.connect_amqp()
    message_count = 150
    for number in range(message_count):
        amqp.publish("unknown", number)
    wait_until(
        "all messages are rejected", lambda: amqp.get_queue_depth("rejected") == message_count
    )
    expected = deployment.run_cli_json("rejected", "list")
    assert [int(message["body"]) for message in expected] == list(range(message_count))

    for _ in range(READ_COUNT):
        assert deployment.run_cli_json("rejected", "list") == expected
        assert deployment.run_cli_json("rejected", "list", "--limit", "7") == expected[:7]
        assert api.send_request("GET", "/rejected").text.count('<th scope="row">unknown') == 50
    with ThreadPoolExecutor(4) as pool:
        listings = list(pool.map(lambda _: deployment.run_cli_json("rejected", "list"), range(4)))
        assert listings == [expected] * 4
    for number in range(message_count):
        method, _, body = amqp.receive_message(f"{deployment.namespace}.rejected")
        assert (int(body), method.redelivered) == (number, False)
    assert deployment.run_cli_json("rejected", "list") == []


def test_rejected_messages_from_0_1_0_are_listed_even_at_the_delivery_limit(deployment):
    deployment.start_service("dev")
    amqp = deployment.connect_amqp()
    message_count = 100
    queue = f"{deployment.namespace}.rejected"
    for number in range(message_count):
        amqp.publish("old", number, exchange="rejected", headers={"runtree-reason": "a reason"})
    wait_until("all messages are queued", lambda: amqp.get_queue_depth("rejected") == message_count)
    # Requeue the messages up to the limit, as `rejected list` did in release 0.1.0. One more
    # requeue would drop them.
    for _ in range(DELIVERY_LIMIT):
        channel = amqp.connection.channel()
        channel.basic_consume(queue, lambda *_: None)
        wait_until("all messages are delivered", lambda: amqp.get_queue_depth("rejected") == 0)
        # Make the broker close the channel. pika's `close` would first cancel the consumer and
        # reject its messages.
        with pytest.raises(ChannelClosedByBroker):
            channel.queue_declare(f"{queue}.missing", passive=True)
        wait_until(
            "all messages are requeued", lambda: amqp.get_queue_depth("rejected") == message_count
        )
    amqp.publish("new", message_count)
    wait_until(
        "the new message is rejected", lambda: amqp.get_queue_depth("rejected") == message_count + 1
    )

    assert list_rejected_bodies(deployment, "--limit", "3") == [0, 1, 2]
    for _ in range(READ_COUNT):
        assert list_rejected_bodies(deployment) == list(range(message_count + 1))
    assert deployment.run_cli_json("rejected", "list")[0]["reason"] == "a reason"
    assert int(amqp.receive_body(queue)) == 0
    assert list_rejected_bodies(deployment) == list(range(1, message_count + 1))


def test_retry_and_remove_keep_the_other_rejected_messages_in_order(deployment):
    deployment.start_service("dev")
    amqp = deployment.connect_amqp()
    message_count = 210
    for number in range(message_count):
        amqp.publish(["kept", "later", "removed"][number % 3], number)
    wait_until(
        "all messages are rejected", lambda: amqp.get_queue_depth("rejected") == message_count
    )
    for _ in range(READ_COUNT):
        deployment.run_cli("rejected", "retry", "--activity", "later", exit_code=2)
    assert list_rejected_bodies(deployment) == list(range(message_count))

    deployment.write_config(extra_toml="[activity.later]\ncommand = ['cat']\nexternal = true")
    runs = deployment.run_cli_json("rejected", "retry", "--activity", "later")
    assert [run["input"] for run in runs] == list(range(1, message_count, 3))
    assert "70 removed" in deployment.run_cli("rejected", "remove", "--activity", "removed").stderr
    assert list_rejected_bodies(deployment) == list(range(0, message_count, 3))
    assert amqp.get_queue_depth("rejected") == 70


def test_retry_keeps_rejected_messages_when_the_state_store_is_full(deployment):
    start_redis = deployment.configure_private_server("redis")
    start_redis()
    api = deployment.start_service("dev")
    amqp = deployment.connect_amqp()
    message_count = 100
    for number in range(message_count):
        amqp.publish("echo", number, exchange="rejected")
    wait_until("all messages are queued", lambda: amqp.get_queue_depth("rejected") == message_count)
    stop_service(api)
    redis_cli = ["redis-cli", "-u", deployment.env["RUNTREE_REDIS_URL"]]
    deployment.run_command(*redis_cli, "CONFIG", "SET", "maxmemory", "1")
    for _ in range(READ_COUNT):
        deployment.run_cli("rejected", "retry", exit_code=2)
    deployment.run_command(*redis_cli, "CONFIG", "SET", "maxmemory", "0")
    runs = deployment.run_cli_json("rejected", "retry")
    assert [run["input"] for run in runs] == list(range(message_count))


def test_prefetch_changes_lose_no_submitted_message(deployment):
    stop_service(deployment.start_service("worker"))
    amqp = deployment.connect_amqp()
    message_count = 0
    # Each change between small and large messages makes the consumer change its prefetch count.
    for _ in range(READ_COUNT):
        for body in [b"1"] * 150 + [b" " * 500_000 + b"1"] * 40:
            amqp.publish("echo", body)
            message_count += 1
    wait_until("all messages are queued", lambda: amqp.get_queue_depth("submit") == message_count)
    api = deployment.start_service("coordinator")
    wait_until(
        "all messages are accepted",
        lambda: get_pending_count(api) >= message_count,
        timeout_seconds=40,
    )
    stop_service(api)
    assert len(deployment.run_cli_json("list")) == message_count
    assert amqp.get_queue_depth("submit") == 0


def test_failing_batch_loses_no_submitted_message(deployment):
    stop_service(deployment.start_service("worker"))
    amqp = deployment.connect_amqp()
    exchange = f"{deployment.namespace}.rejected"
    api = deployment.start_service("coordinator")
    # An exchange of the wrong type makes every attempt to store a rejected message fail.
    amqp.channel.exchange_delete(exchange)
    amqp.channel.exchange_declare(exchange, "direct")
    message_count = 40
    for number in range(message_count):
        amqp.publish("unknown" if number % 2 else "echo", number, user_id="guest")
    wait_until("the batch has failed", lambda: "will be retried" in deployment.read_log())
    # Longer than the 20 s after which a failing batch is republished.
    time.sleep(25)
    amqp.channel.exchange_delete(exchange)

    wait_until(
        "all messages are rejected",
        lambda: amqp.get_queue_depth("rejected") >= message_count // 2,
        timeout_seconds=20,
    )
    wait_until(
        "all messages are accepted",
        lambda: get_pending_count(api) >= message_count // 2,
        timeout_seconds=20,
    )
    stop_service(api)
    assert sorted(list_rejected_bodies(deployment)) == list(range(1, message_count, 2))
    runs = deployment.run_cli_json("list")
    assert sorted(run["input"] for run in runs) == list(range(0, message_count, 2))


@pytest.mark.parametrize(
    "break_command, repair_command",
    [
        ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0"),
        ("ACL SETUSER default -@scripting", "ACL SETUSER default +@all"),
    ],
    ids=["full", "denied"],
)
def test_state_store_write_errors_lose_no_submitted_message(
    deployment, break_command, repair_command
):
    start_redis = deployment.configure_private_server("redis")
    start_redis()
    stop_service(deployment.start_service("worker"))
    api = deployment.start_service("coordinator")
    amqp = deployment.connect_amqp()
    message_count = 100
    redis_cli = ["redis-cli", "-u", deployment.env["RUNTREE_REDIS_URL"]]
    deployment.run_command(*redis_cli, *break_command.split())
    for number in range(message_count):
        amqp.publish("echo", number)
    # Long enough for more attempts, 500 ms apart, than the delivery limit allows.
    time.sleep(8)
    deployment.run_command(*redis_cli, *repair_command.split())
    wait_until(
        "all messages are accepted",
        lambda: get_pending_count(api) >= message_count,
        timeout_seconds=20,
    )
    stop_service(api)
    runs = deployment.run_cli_json("list")
    assert sorted(run["input"] for run in runs) == list(range(message_count))
