"""Runs one workload on Celery and prints the measurement: peer.py WORKLOAD ROOT_COUNT."""

import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import redis
from celery import Celery, chord
from kombu import Exchange, Queue

# These match src/workload.rs.
CHILD_COUNT = 10
CALLER_COUNT = 64

# The same durability as runtree: a quorum queue, confirms, late acknowledgement, stored results.
app = Celery("peer", broker=os.environ["TEST_AMQP_URL"], backend=os.environ["TEST_REDIS_URL"])
app.conf.update(
    task_queues=[
        Queue(
            "celery",
            Exchange("tasks", "topic"),
            "celery",
            queue_arguments={"x-queue-type": "quorum"},
        )
    ],
    task_default_exchange="tasks",
    task_default_exchange_type="topic",
    broker_transport_options={"confirm_publish": True},
    broker_pool_limit=CALLER_COUNT,
    task_acks_late=True,
    worker_prefetch_multiplier=64,
    worker_enable_remote_control=False,
)


def add_five(task_input: dict[str, Any]) -> int:
    return int(task_input["n"]) + 5


def sum_outputs(outputs: list[int]) -> int:
    return sum(outputs)


add_task = app.task(name="add")(add_five)
sum_task = app.task(name="total")(sum_outputs)


def build_input(number: int) -> dict[str, Any]:
    return {"n": number, "pad": "x" * 80}


def submit_root(workload: str, number: int) -> None:
    if workload == "family":
        chord(add_task.s(build_input(number)) for _ in range(CHILD_COUNT))(sum_task.s())
    else:
        follow_up = add_task.si(build_input(number)) if workload == "follow" else None
        add_task.apply_async([build_input(number)], link=follow_up)


def measure_latency(root_count: int) -> float:
    """Returns the median round-trip time in milliseconds."""
    latencies = []
    for number in range(root_count):
        started_at = time.perf_counter()
        assert add_task.delay(build_input(number)).get() == number + 5
        latencies.append(time.perf_counter() - started_at)
    return statistics.median(latencies) * 1000


def wait_for_result_keys(redis_client: Any, run_count: int) -> Any:
    """Polls until `run_count` results are stored, and returns their keys."""
    while True:
        # KEYS scans the whole database, so it runs only once DBSIZE is large enough.
        if redis_client.dbsize() >= run_count:
            keys = redis_client.keys("*-task-meta-*")
            if len(keys) >= run_count:
                return keys
        time.sleep(0.01)


def measure_throughput(workload: str, root_count: int) -> float:
    """Returns the number of runs per second."""
    redis_client: Any = redis.Redis.from_url(os.environ["TEST_REDIS_URL"])
    redis_client.flushall()
    runs_per_root = {"family": CHILD_COUNT + 1, "follow": 2}.get(workload, 1)
    run_count = root_count * runs_per_root

    started_at = time.perf_counter()
    with ThreadPoolExecutor(CALLER_COUNT if workload == "single" else 1) as executor:
        list(executor.map(lambda number: submit_root(workload, number), range(root_count)))
    keys = wait_for_result_keys(redis_client, run_count)
    seconds = time.perf_counter() - started_at

    outputs = [app.backend.decode(result)["result"] for result in redis_client.mget(keys)]
    # A `family` parent returns the sum of its children's outputs, so those count twice.
    multiplier = 2 * CHILD_COUNT if workload == "family" else runs_per_root
    assert sum(outputs) == multiplier * sum(number + 5 for number in range(root_count))
    return run_count / seconds


def main(workload: str, root_count: int) -> None:
    flags = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
    command = [sys.executable, "-B", "-m", "celery", "-A", "peer", "worker", "-c", "2", *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as worker:
        try:
            # The first result shows that the worker is ready.
            add_task.delay(build_input(0)).get(timeout=60)
            if workload == "latency":
                print(measure_latency(root_count))
            else:
                print(measure_throughput(workload, root_count))
        finally:
            worker.terminate()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
