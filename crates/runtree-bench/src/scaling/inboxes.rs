//! Cases in which runs come from an inbox, through a trigger or a real-time flow.

use std::{
    ops::Range,
    time::{Duration, Instant, SystemTime},
};

use runtree::{Batch, Definitions, Flow, Inbox, Result, Trigger};

use super::{
    amqp::{open_channel, publish_inputs},
    http::HttpApi,
    support::{format_peak_memory, format_throughput, run_cli},
};
use crate::{
    activities::ADD,
    harness,
    systems::runtree::Runtree,
    workload::{Input, System, Workload, split_into_batches},
};

const STREAMING_FLOW: Flow<Input> = Flow::new("live", ADD).inbox("add");
const LATENCY_SAMPLE_COUNT: usize = 500;

/// Defines the inbox `add`, with a rule that is evaluated for every item and matches none.
fn build_inbox_definitions() -> Definitions {
    Definitions::default()
        .inbox(Inbox::new("other"))
        .inbox(Inbox::new("add").rule("item.n < 0", "other"))
}

/// How items are pushed.
#[derive(Clone, Copy)]
enum Transport {
    RustClient,
    Http,
}

/// runtree with one worker, and a trigger that starts an `ADD` run for each item of the inbox.
struct TriggeredInbox {
    api: HttpApi,
    transport: Transport,
}

impl TriggeredInbox {
    async fn start(transport: Transport, coordinator_count: usize) -> Result<Self> {
        harness::reset_redis().await?;
        // This starts the first coordinator.
        let mut api = HttpApi::start().await?;
        for _ in 1..coordinator_count {
            api.system.spawn_coordinator("127.0.0.1:0")?;
        }
        let definitions =
            build_inbox_definitions().trigger(Trigger::new("add", "add").inbox("add"));
        api.system.client.apply(&definitions, Default::default()).await?;
        // Let the coordinators start and load the trigger.
        tokio::time::sleep(Duration::from_millis(500)).await;
        Ok(Self { api, transport })
    }

    async fn wait_for_success_count(&self, run_count: i64) -> Result {
        harness::wait_until(async || {
            tokio::time::sleep(Duration::from_millis(10)).await;
            Ok(self.api.system.client.inspect().get_activity_stats().await?["add"].succeeded_count
                as i64
                == run_count)
        })
        .await
    }

    /// Formats the median and the 99th percentile of the time from a push to the start of its run.
    async fn measure_trigger_latency(&self) -> Result<String> {
        let client = &self.api.system.client;
        let mut latencies_ms = Vec::new();
        for number in 0..LATENCY_SAMPLE_COUNT as i64 {
            let pushed_at_ms = SystemTime::UNIX_EPOCH.elapsed()?.as_millis() as i64;
            let item = client.push("add", Input::new(number)).await?;
            let run = client.wait_for_run(item.id).await?;
            let started_at = run.started_at.ok_or("the run has no started_at")?;
            latencies_ms.push(started_at.as_millisecond() - pushed_at_ms);
        }
        latencies_ms.sort_unstable();
        let median_ms = latencies_ms[LATENCY_SAMPLE_COUNT / 2];
        let p99_ms = latencies_ms[LATENCY_SAMPLE_COUNT * 99 / 100];
        Ok(format!("{median_ms} ms, 99% in {p99_ms} ms"))
    }
}

fn format_json_lines(numbers: Range<i64>) -> Result<String> {
    let lines = numbers.map(|number| serde_json::to_string(&Input::new(number)));
    Ok(lines.collect::<Result<Vec<_>, _>>()?.join("\n"))
}

impl System for TriggeredInbox {
    async fn submit_roots(&self, _: Workload, numbers: Range<i64>) -> Result {
        let system = &self.api.system;
        // An item's id is also the id of the run that it triggers.
        let last_root_id = match self.transport {
            Transport::Http => {
                let body = format_json_lines(numbers)?;
                self.api.post_body("inboxes/add/items", "application/jsonl", body).await?.parse()?
            }
            Transport::RustClient => {
                let mut items = system.client.push_all("add", numbers.map(Input::new)).await?;
                items.pop().ok_or("no item was pushed")?.id.cast()
            }
        };
        system.last_root_id.set(Some(last_root_id));
        Ok(())
    }

    async fn wait_for_results(&self, run_count: i64) -> Result<Instant> {
        let system = &self.api.system;
        // The last run may not exist yet. This wait also accepts the id of a pending item.
        system.client.wait_for_run(system.last_root_id.get().ok_or("no item was pushed")?).await?;
        system.wait_for_results(run_count).await
    }

    async fn read_outputs(&self) -> Result<Vec<i64>> {
        self.api.system.read_outputs().await
    }

    async fn submit_and_wait(&self, _: i64) -> Result<i64> {
        Err("an inbox's latency is measured by measure_trigger_latency".into())
    }
}

/// Each throughput is measured from the first push until the last result is stored.
pub async fn measure_inbox(item_count: i64) -> Result<String> {
    let root_count = item_count / 2;
    let baseline =
        Runtree::start(&[]).await?.measure_workload(Workload::Single, root_count).await?;
    let mut measurements =
        vec![format!("single with no inbox {}", Workload::Single.format_value(baseline))];
    for (label, workload, transport, coordinator_count) in [
        ("single", Workload::Single, Transport::RustClient, 1),
        ("with 8 coordinators", Workload::Single, Transport::RustClient, 8),
        ("bulk", Workload::Bulk, Transport::RustClient, 1),
        ("over HTTP", Workload::Bulk, Transport::Http, 1),
    ] {
        let inbox = TriggeredInbox::start(transport, coordinator_count).await?;
        let rate = workload.measure_system(&inbox, root_count).await?;
        measurements.push(format!("{label} {}", workload.format_value(rate)));
    }

    let inbox = TriggeredInbox::start(Transport::RustClient, 1).await?;
    let system = &inbox.api.system;
    let (_connection, channel) = open_channel().await?;
    let started_at = Instant::now();
    let exchange = format!("{}.inbox", system.client.settings().namespace);
    publish_inputs(&exchange, &channel, item_count, |_| Default::default()).await?;
    inbox.wait_for_success_count(item_count).await?;
    measurements.push(format!("over AMQP {}", format_throughput(item_count, started_at)));

    std::fs::write(system.directory.path().join("items.jsonl"), format_json_lines(0..item_count)?)?;
    let started_at = Instant::now();
    run_cli(system, &["inbox", "push", "add", "--each", "items.jsonl"]).await?;
    inbox.wait_for_success_count(2 * item_count).await?;
    measurements.push(format!("--each {}", format_throughput(item_count, started_at)));
    drop(inbox);

    let inbox = TriggeredInbox::start(Transport::RustClient, 3).await?;
    measurements.push(format!("fires in {}", inbox.measure_trigger_latency().await?));
    Ok(measurements.join("; "))
}

pub async fn measure_streaming_flow(item_count: i64) -> Result<String> {
    let system = Runtree::start(&[]).await?;
    let client = &system.client;
    client.apply(&build_inbox_definitions().activity(STREAMING_FLOW), Default::default()).await?;
    let started_at = Instant::now();
    let flow_id = client.start(STREAMING_FLOW, Batch::from_source()).await?;
    for batch in split_into_batches(item_count, 1_000) {
        client.push_all("add", batch.map(Input::new)).await?;
    }
    harness::wait_until(async || {
        // Poll less often as time passes, which keeps the measurement error near 1%.
        tokio::time::sleep(started_at.elapsed() / 100).await;
        let progress = client.show(flow_id).await?.progress;
        Ok(progress.is_some_and(|progress| progress.done as i64 == item_count))
    })
    .await?;
    let throughput = format_throughput(item_count, started_at);
    Ok(format!("{throughput}; worker's peak {}", format_peak_memory(&system)?))
}
