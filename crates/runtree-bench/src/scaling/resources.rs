//! Cases that measure memory, CPU time and the effect of adding workers.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use runtree::Result;

use super::support::{
    format_memory, format_peak_memory, format_throughput, measure_cli, run_cli, wait_for_success,
};
use crate::{
    activities::{ADD, SLEEP, WAIT_FOR_RUN},
    harness::{self, check_equal},
    systems::runtree::Runtree,
    workload::{Input, System, Workload, split_into_batches, sum_expected_outputs},
};

/// Submits every run before a worker exists, drains the backlog, and then lists the stored runs.
pub async fn measure_backlog(run_count: i64) -> Result<String> {
    let mut system = Runtree::connect(&[]).await?;
    let initial_redis_bytes: f64 = harness::read_redis_info("used_memory").await?;
    let submit_started_at = Instant::now();
    for batch in split_into_batches(run_count, 1_000) {
        system.submit_roots(Workload::Bulk, batch).await?;
    }
    let submit_throughput = format_throughput(run_count, submit_started_at);

    let drain_started_at = Instant::now();
    system.start_worker(&[]).await?;
    let drained_at = system.wait_for_results(run_count).await?;
    let drain_rate = run_count as f64 / drained_at.duration_since(drain_started_at).as_secs_f64();
    let output_sum = system.read_outputs().await?.iter().sum();
    check_equal("the output sum", output_sum, sum_expected_outputs(run_count))?;
    let final_redis_bytes: f64 = harness::read_redis_info("used_memory").await?;
    let bytes_per_run = (final_redis_bytes - initial_redis_bytes) / run_count as f64;

    let newest_line = run_cli(&system, &["list", "--limit", "1"]).await?.remove(0);
    // The line begins with the run's UUID.
    let newest_id = &newest_line[..36];
    let peak_memory = format_peak_memory(&system)?;
    let page_duration = measure_cli(&system, &["list", "--limit", "50"], 50).await?;
    let failed_duration = measure_cli(&system, &["list", "--status", "failed"], 0).await?;
    let all_duration = measure_cli(&system, &["list"], run_count).await?;
    let tree_duration = measure_cli(&system, &["tree", newest_id], 1).await?;
    Ok(format!(
        "submit {submit_throughput}; drain {drain_rate:.0}/s; worker's peak {peak_memory}; \
         {bytes_per_run:.0} bytes per stored run; list of 50 {page_duration}, of the failed \
         {failed_duration}, of all {all_duration}; tree {tree_duration}"
    ))
}

/// Runs that sleep for 50 ms, on workers with 1, 16 and 256 slots. Each slot has 5 s of work.
pub async fn measure_worker_scaling(worker_count: i64) -> Result<String> {
    let mut measurements = Vec::new();
    for slot_count in [1, 16, 256] {
        let mut system = Runtree::connect(&[("slots", &slot_count.to_string())]).await?;
        for _ in 0..worker_count {
            system.start_worker(&[]).await?;
        }
        let run_count = worker_count * slot_count * 100;
        let started_at = Instant::now();
        system.client.call_all(SLEEP, vec![50; run_count as usize]).await?;
        let rate = run_count as f64 / started_at.elapsed().as_secs_f64();
        measurements.push(format!("{slot_count} slots {rate:.1}/s"));
    }
    Ok(measurements.join(", "))
}

/// The memory of a worker that has `parent_count` waiting runs, and the time to resume them all.
pub async fn measure_waiting_parents(parent_count: i64) -> Result<String> {
    let system = Runtree::start(&[("max_waiting", "1000000")]).await?;
    let client = &system.client;
    tokio::time::sleep(Duration::from_secs(1)).await;
    let idle_memory = format_memory(&system, "VmRSS")?;
    let anonymous_memory = format_memory(&system, "RssAnon")?;

    let awaited_ids = client
        .start_all(SLEEP, vec![0; parent_count as usize])
        .priority()
        .delay(Duration::from_hours(1))
        .await?;
    let parent_ids = client.start_all(WAIT_FOR_RUN, awaited_ids.iter().map(|id| id.cast())).await?;
    harness::wait_until(async || {
        Ok(client.workers().await?[0].waiting_count as i64 == parent_count)
    })
    .await?;
    let waiting_memory = format_memory(&system, "VmRSS")?;

    let started_at = Instant::now();
    stream::iter(awaited_ids)
        .map(|id| client.cancel(id))
        .buffer_unordered(1_000)
        .try_for_each(async |_| Ok(()))
        .await?;
    wait_for_success(&system, parent_ids).await?;
    Ok(format!(
        "idle worker {idle_memory}, {anonymous_memory} of it not mapped from files; all waiting \
         {waiting_memory}; resumed in {}",
        format_throughput(parent_count, started_at)
    ))
}

/// The CPU time that each process uses per run of the `bulk` workload.
pub async fn measure_cpu_time(run_count: i64) -> Result<String> {
    let system = Runtree::start(&[]).await?;
    let processes = [
        ("client", std::process::id()),
        ("worker", system.processes[0].id().ok_or("the worker has exited")?),
        ("Redis", harness::read_redis_info("process_id").await?),
        ("RabbitMQ", harness::read_env_variable("BENCH_RABBITMQ_PID")?.parse()?),
    ];
    let read_cpu_times = || -> Result<Vec<f64>> {
        processes.iter().map(|(_, process_id)| harness::read_cpu_seconds(*process_id)).collect()
    };

    let seconds_before = read_cpu_times()?;
    let mut last_batch_ids = Vec::new();
    for batch in split_into_batches(run_count, 1_000) {
        last_batch_ids = system.client.start_all(ADD, batch.map(Input::new)).await?;
    }
    wait_for_success(&system, last_batch_ids).await?;
    let seconds_after = read_cpu_times()?;

    let mut measurements = Vec::new();
    for (index, (name, _)) in processes.iter().enumerate() {
        let microseconds = (seconds_after[index] - seconds_before[index]) * 1e6 / run_count as f64;
        measurements.push(format!("{name} {microseconds:.1} µs"));
    }
    Ok(measurements.join(", "))
}
