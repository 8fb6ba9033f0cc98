//! Cases that vary the size of inputs, the shape of run trees and the way that runs are stored.

use std::time::Instant;

use clap::ValueEnum;
use futures_util::{StreamExt, TryStreamExt, stream};
use runtree::{Outcome, Result};

use super::support::{encode_inputs, format_throughput, measure_cli, wait_for_success};
use crate::{
    activities::{ADD, ECHO_COUNT_VARIABLE, FAN_OUT, QUEUE_AND_SLEEP, RECURSE},
    harness::{check_condition, check_equal},
    systems::runtree::Runtree,
    workload::{Input, Workload, sum_expected_outputs},
};

/// An upper bound on the JSON of an `Input` without its padding.
const INPUT_OVERHEAD_BYTES: usize = 32;

pub async fn measure_10_kb_inputs(run_count: i64) -> Result<String> {
    measure_large_inputs(run_count, 10_000).await
}

pub async fn measure_1_mib_inputs(run_count: i64) -> Result<String> {
    measure_large_inputs(run_count, 1 << 20).await
}

async fn measure_large_inputs(run_count: i64, input_bytes: usize) -> Result<String> {
    let system = Runtree::start(&[]).await?;
    let started_at = Instant::now();
    let inputs = (0..run_count)
        .map(|number| Input { number, padding: "x".repeat(input_bytes - INPUT_OVERHEAD_BYTES) });
    let outputs = system.client.call_all(ADD, inputs).await?;
    check_condition(outputs.into_iter().eq(5..run_count + 5), "an output is incorrect")?;
    Ok(format_throughput(run_count, started_at))
}

/// One parent with `child_count` children, and then `runtree tree` of that parent.
pub async fn measure_wide_tree(child_count: i64) -> Result<String> {
    let system = Runtree::start(&[]).await?;
    let started_at = Instant::now();
    let parent_id = system.client.start(FAN_OUT, child_count).await?;
    let outcome = system.client.wait(parent_id).await?;
    check_equal("the outcome", outcome, Outcome::Succeeded(sum_expected_outputs(child_count)))?;
    let throughput = format_throughput(child_count, started_at);
    let tree_duration =
        measure_cli(&system, &["tree", &parent_id.to_string()], child_count + 1).await?;
    Ok(format!("{throughput}; tree {tree_duration}"))
}

/// A chain of `depth` nested calls.
pub async fn measure_deep_tree(depth: i64) -> Result<String> {
    let system = Runtree::start(&[]).await?;
    let started_at = Instant::now();
    check_equal("the depth", system.client.call(RECURSE, depth).await?, depth)?;
    Ok(format_throughput(depth, started_at))
}

/// A fixed number of runs, divided evenly among `activity_count` activities.
pub async fn measure_many_activities(activity_count: i64) -> Result<String> {
    const RUN_COUNT: i64 = 100_000;
    let mut system = Runtree::connect(&[]).await?;
    let spawned_at = Instant::now();
    system.start_worker(&[(ECHO_COUNT_VARIABLE, &activity_count.to_string())]).await?;
    let startup_seconds = spawned_at.elapsed().as_secs_f64();

    let started_at = Instant::now();
    let mut run_ids = Vec::new();
    for index in 0..activity_count {
        let inputs = encode_inputs(RUN_COUNT / activity_count)?;
        run_ids.extend(system.client.start_all(&*format!("echo-{index}"), inputs).await?);
    }
    wait_for_success(&system, run_ids).await?;
    let throughput = format_throughput(RUN_COUNT, started_at);
    Ok(format!("{throughput}; worker startup {startup_seconds:.1} s"))
}

/// As the `single` workload, with an idempotency key for each run. The keys distribute the runs
/// over all shards.
pub async fn measure_keyed_runs(run_count: i64) -> Result<String> {
    let system = Runtree::start(&[]).await?;
    let started_at = Instant::now();
    let start_run = |number: i64| {
        system.client.start(ADD, Input::new(number)).key(number.to_string()).into_future()
    };
    let run_ids =
        stream::iter(0..run_count).map(start_run).buffer_unordered(64).try_collect().await?;
    wait_for_success(&system, run_ids).await?;
    Ok(format_throughput(run_count, started_at))
}

/// Every workload on SQLite, scaled so that `bulk` has `bulk_root_count` roots.
pub async fn measure_embedded_mode(bulk_root_count: i64) -> Result<String> {
    let mut measurements = Vec::new();
    for &workload in Workload::value_variants() {
        let root_count =
            workload.get_root_count() * bulk_root_count / Workload::Bulk.get_root_count();
        let system = Runtree::start(&[("data", "")]).await?;
        let value = system.measure_workload(workload, root_count).await?;
        measurements.push(format!("{} {}", workload.format_name(), workload.format_value(value)));
    }
    Ok(measurements.join(", "))
}

/// Parents that sleep for a second, which lets their queued children move to deferred exchanges.
/// The time includes the deletion of those exchanges.
pub async fn measure_deferred_children(parent_count: i64) -> Result<String> {
    measure_queued_children(parent_count, 1_000, &[]).await
}

pub async fn measure_immediately_deferred_children(parent_count: i64) -> Result<String> {
    measure_queued_children(parent_count, 0, &[("park_after", "0")]).await
}

async fn measure_queued_children(
    parent_count: i64,
    sleep_ms: u64,
    settings: &[(&str, &str)],
) -> Result<String> {
    let system = Runtree::start(settings).await?;
    let started_at = Instant::now();
    let inputs = vec![sleep_ms; parent_count as usize];
    for parent_id in system.client.start_all(QUEUE_AND_SLEEP, inputs).await? {
        system.client.wait_family(parent_id).await?;
        let tree = system.client.tree(parent_id).await?;
        check_equal("the child's output", tree.children[0].run.output.as_str(), "5")?;
    }
    Ok(format_throughput(parent_count, started_at))
}
