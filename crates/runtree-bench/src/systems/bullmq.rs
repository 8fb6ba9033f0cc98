//! BullMQ's official Rust crate. The `family` and `follow` workloads are BullMQ flows, whose
//! children are declared at submission.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use bullmq::{
    BulkJob, FlowJob, FlowProducer, FlowProducerOptions, Job, Queue, QueueEvent, QueueEvents,
    QueueEventsOptions, QueueOptions, Worker, WorkerOptions, options::RedisConnectionOptions,
};
use runtree::Result;
use tokio::{process::Child, sync::OnceCell};

use super::read_peer_setting;
use crate::{
    harness,
    workload::{CHILD_COUNT, Input, System, Workload},
};

const QUEUE_NAME: &str = "bench";
/// The Redis key that the worker sets once it has started.
const READY_KEY: &str = "bullmq-is-ready";

fn build_connection_options() -> Result<RedisConnectionOptions> {
    Ok(RedisConnectionOptions { url: harness::get_redis_url()?, ..Default::default() })
}

pub async fn run_worker() -> Result {
    let process_job = async |job: Job, _| {
        let output = if job.name() == "sum" {
            let child_outputs = job.get_children_values().await?;
            child_outputs.values().filter_map(|output| output.as_i64()).sum::<i64>()
        } else {
            job.data()["n"].as_i64().unwrap_or_default() + 5
        };
        Ok(output.into())
    };
    let options = WorkerOptions {
        connection: build_connection_options()?,
        concurrency: read_peer_setting("BULLMQ_CONCURRENCY", 256),
        ..Default::default()
    };
    let worker = Worker::with_options(QUEUE_NAME, process_job, options).await?;
    redis::Cmd::set(READY_KEY, 1).exec_async(&mut harness::connect_redis().await?).await?;
    while worker.next_event().await.is_some() {}
    Ok(())
}

pub struct Bullmq {
    queue: Queue,
    flow_producer: FlowProducer,
    /// Opened on first use, because only the `latency` workload reads events.
    events: OnceCell<QueueEvents>,
    _worker: Child,
}

impl Bullmq {
    pub async fn start() -> Result<Self> {
        let worker = harness::build_command("bullmq")?.spawn()?;
        let mut redis = harness::connect_redis().await?;
        harness::wait_until(async || {
            Ok(redis::Cmd::exists(READY_KEY).query_async(&mut redis).await?)
        })
        .await?;
        let queue_options =
            QueueOptions { connection: build_connection_options()?, ..Default::default() };
        let flow_options =
            FlowProducerOptions { connection: build_connection_options()?, prefix: None };
        Ok(Self {
            queue: Queue::with_options(QUEUE_NAME, queue_options).await?,
            flow_producer: FlowProducer::with_options(flow_options).await?,
            events: OnceCell::new(),
            _worker: worker,
        })
    }
}

/// Builds a flow for each of `numbers`: a job `parent_name` with `child_count` `add` children.
fn build_flows(parent_name: &str, child_count: i64, numbers: Range<i64>) -> Result<Vec<FlowJob>> {
    let build_flow = |number| {
        let build_job = |name| FlowJob::new(name, QUEUE_NAME, Input::new(number));
        let children = (0..child_count).map(|_| build_job("add")).collect::<Result<_, _>>()?;
        Ok(FlowJob { children: Some(children), ..build_job(parent_name)? })
    };
    numbers.map(build_flow).collect()
}

async fn subscribe_to_events() -> Result<QueueEvents> {
    let options =
        QueueEventsOptions { connection: build_connection_options()?, ..Default::default() };
    let events = QueueEvents::with_options(QUEUE_NAME, options).await?;
    // The listener receives only the events that occur after its first read has begun.
    tokio::time::sleep(Duration::from_millis(200)).await;
    Ok(events)
}

impl System for Bullmq {
    async fn submit_roots(&self, workload: Workload, numbers: Range<i64>) -> Result {
        match workload {
            Workload::Single => {
                self.queue.add("add", Input::new(numbers.start)).await?;
            }
            Workload::Family => {
                self.flow_producer.add_bulk(build_flows("sum", CHILD_COUNT, numbers)?).await?;
            }
            Workload::Follow => {
                self.flow_producer.add_bulk(build_flows("add", 1, numbers)?).await?;
            }
            _ => {
                let jobs = numbers.map(|number| BulkJob::new("add", Input::new(number)));
                self.queue.add_bulk(jobs.collect()).await?;
            }
        }
        Ok(())
    }

    async fn wait_for_results(&self, run_count: i64) -> Result<Instant> {
        harness::wait_until(async || {
            Ok(self.queue.get_completed_count().await? as i64 >= run_count)
        })
        .await?;
        Ok(Instant::now())
    }

    async fn read_outputs(&self) -> Result<Vec<i64>> {
        let mut redis = harness::connect_redis().await?;
        let list_command = redis::Cmd::zrange(format!("bull:{QUEUE_NAME}:completed"), 0, -1);
        let job_ids: Vec<String> = list_command.query_async(&mut redis).await?;
        let mut pipeline = redis::pipe();
        for job_id in job_ids {
            pipeline.hget(format!("bull:{QUEUE_NAME}:{job_id}"), "returnvalue");
        }
        Ok(pipeline.query_async(&mut redis).await?)
    }

    async fn submit_and_wait(&self, number: i64) -> Result<i64> {
        let events = self.events.get_or_try_init(subscribe_to_events).await?;
        self.queue.add("add", Input::new(number)).await?;
        loop {
            let entry = events.next_event().await.ok_or("the event stream has ended")?;
            if let QueueEvent::Completed { return_value, .. } = entry.event {
                return Ok(return_value.parse()?);
            }
        }
    }
}
