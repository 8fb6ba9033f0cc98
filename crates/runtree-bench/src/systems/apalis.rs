//! apalis on Redis. It does not support child tasks.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use apalis::prelude::*;
use apalis_redis::{Config, RedisStorage};
use futures_util::{StreamExt, stream};
use redis::aio::PubSubStream;
use runtree::Result;
use tokio::{process::Child, sync::Mutex};

use super::read_peer_setting;
use crate::{
    harness,
    workload::{Input, System, Workload},
};

/// The environment variable that makes the worker emit events. They reduce throughput, so only the
/// `latency` workload enables them.
const EVENTS_VARIABLE: &str = "APALIS_EVENTS";
const POLL_INTERVAL: Duration = Duration::from_millis(1);

fn build_config(emits_events: bool) -> Config {
    // With locks enabled, a worker that locks about 8,000 tasks at once fails in Lua's `unpack`.
    let locks_tasks = read_peer_setting("APALIS_LOCKS", 0) == 1;
    Config::default()
        .queue("bench")
        .batch_size(read_peer_setting("APALIS_BATCH", 1_000))
        .lock_tasks(locks_tasks)
        .emit_events(emits_events)
}

async fn connect_storage(emits_events: bool) -> Result<RedisStorage<Input>> {
    let connection_config = redis::aio::ConnectionManagerConfig::new().set_response_timeout(None);
    let client = redis::Client::open(harness::get_redis_url()?)?;
    let connection = client.get_connection_manager_with_config(connection_config).await?;
    Ok(RedisStorage::new(connection).with_config(build_config(emits_events)))
}

async fn subscribe_to_channel(channel: String) -> Result<PubSubStream> {
    let mut pubsub = redis::Client::open(harness::get_redis_url()?)?.get_async_pubsub().await?;
    pubsub.subscribe(channel).await?;
    Ok(pubsub.into_on_message())
}

pub async fn run_worker() -> Result {
    let emits_events = harness::read_env_variable(EVENTS_VARIABLE)? == "true";
    let channel = format!("tasks:{}:available", build_config(emits_events).active_jobs_list());
    let notifications = subscribe_to_channel(channel).await?;
    let ticks = stream::repeat(()).then(|()| tokio::time::sleep(POLL_INTERVAL));
    let mut wakeups = stream::select(notifications.map(drop), ticks).boxed();
    // apalis polls its strategy only once, so no waker is registered after a tick. If a fetch
    // returns nothing in the same poll, the worker sleeps until its heartbeat, 30 s later. Waking
    // the task after each tick prevents that.
    let wakeups = stream::poll_fn(move |cx| {
        wakeups.poll_next_unpin(cx).map(|tick| tick.inspect(|()| cx.waker().wake_by_ref()))
    });
    let add_five = async |input: Input| Ok::<_, BoxDynError>(input.number + 5);
    let builder = WorkerBuilder::new("bench");
    let storage = connect_storage(emits_events).await?;
    if read_peer_setting("APALIS_OWN_POLLING", 0) == 0 {
        builder.backend(storage.poll_with_stream(wakeups)).build(add_five).run().await?;
    } else {
        builder.backend(storage.poll_with_interval(POLL_INTERVAL)).build(add_five).run().await?;
    }
    Ok(())
}

pub struct Apalis {
    storage: RedisStorage<Input>,
    redis: redis::aio::MultiplexedConnection,
    /// The id of each task that completes, if events are enabled.
    completion_events: Mutex<PubSubStream>,
    worker: Mutex<Child>,
}

impl Apalis {
    pub async fn start(workload: Workload) -> Result<Self> {
        let emits_events = workload == Workload::Latency;
        let worker = harness::build_command("apalis")?
            .env(EVENTS_VARIABLE, emits_events.to_string())
            .spawn()?;
        let mut redis = harness::connect_redis().await?;
        let config = build_config(emits_events);
        harness::wait_until(async || {
            Ok(redis::Cmd::exists(config.workers_set()).query_async(&mut redis).await?)
        })
        .await?;
        let completion_events =
            subscribe_to_channel(format!("tasks:{}", config.done_jobs_set())).await?;
        Ok(Self {
            storage: connect_storage(emits_events).await?,
            redis,
            completion_events: Mutex::new(completion_events),
            worker: Mutex::new(worker),
        })
    }

    async fn read_task_outputs(&self, task_ids: Vec<String>) -> Result<Vec<i64>> {
        let mut pipeline = redis::pipe();
        let key_prefix = self.storage.get_config().job_meta_hash();
        for task_id in task_ids {
            pipeline.hget(format!("{key_prefix}:{task_id}"), "result");
        }
        let results: Vec<String> = pipeline.query_async(&mut self.redis.clone()).await?;
        results.iter().map(|text| Ok(serde_json::from_str::<Result<i64, String>>(text)??)).collect()
    }
}

impl System for Apalis {
    async fn submit_roots(&self, _: Workload, numbers: Range<i64>) -> Result {
        Ok(self.storage.clone().push_bulk(numbers.map(Input::new).collect()).await?)
    }

    async fn wait_for_results(&self, run_count: i64) -> Result<Instant> {
        let count_command = redis::Cmd::scard(self.storage.get_config().done_jobs_set());
        harness::wait_until(async || {
            let is_running = self.worker.lock().await.try_wait()?.is_none();
            harness::check_condition(is_running, "the worker has exited")?;
            Ok(count_command.query_async::<i64>(&mut self.redis.clone()).await? >= run_count)
        })
        .await?;
        Ok(Instant::now())
    }

    async fn read_outputs(&self) -> Result<Vec<i64>> {
        let list_command = redis::Cmd::smembers(self.storage.get_config().done_jobs_set());
        let task_ids = list_command.query_async(&mut self.redis.clone()).await?;
        self.read_task_outputs(task_ids).await
    }

    async fn submit_and_wait(&self, number: i64) -> Result<i64> {
        self.submit_roots(Workload::Latency, number..number + 1).await?;
        let event = self.completion_events.lock().await.next().await;
        let task_id = event.ok_or("the event stream has ended")?.get_payload()?;
        Ok(self.read_task_outputs(vec![task_id]).await?[0])
    }
}
