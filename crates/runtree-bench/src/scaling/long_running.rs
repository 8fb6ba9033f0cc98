//! Cases for suspension, signals, steps, replay and retry.

use std::time::{Duration, Instant, SystemTime};

use futures_util::{StreamExt, TryStreamExt, stream};
use runtree::{Filter, Outcome, Result, Run};

use super::support::{format_memory, format_throughput, wait_for_success};
use crate::{
    activities::{
        ADD, AWAIT_SIGNAL, FAIL_AFTER_CHILDREN, FEATURES_VARIABLE, MEASURE_CALLS, MEASURE_STEPS,
    },
    harness::{self, check_condition, check_equal, compute_median},
    systems::runtree::Runtree,
    workload::{Input, split_into_batches},
};

const LATENCY_SAMPLE_COUNT: usize = 500;
const IDLE_DURATION: Duration = Duration::from_secs(5);

async fn start_system() -> Result<Runtree> {
    let mut system = Runtree::connect(&[]).await?;
    system.start_worker(&[(FEATURES_VARIABLE, "1")]).await?;
    Ok(system)
}

/// Returns the bytes that Redis sends and receives per second.
async fn measure_idle_traffic() -> Result<f64> {
    let read_bytes = async || -> Result<f64> {
        let input_bytes: f64 = harness::read_redis_info("total_net_input_bytes").await?;
        Ok(input_bytes + harness::read_redis_info::<f64>("total_net_output_bytes").await?)
    };
    let initial_bytes = read_bytes().await?;
    tokio::time::sleep(IDLE_DURATION).await;
    Ok((read_bytes().await? - initial_bytes) / IDLE_DURATION.as_secs_f64())
}

async fn wait_until_suspended(system: &Runtree, run_count: i64) -> Result {
    harness::wait_until(async || {
        tokio::time::sleep(Duration::from_millis(50)).await;
        let stats = system.client.inspect().get_activity_stats().await?;
        Ok(stats
            .get(AWAIT_SIGNAL.name())
            .is_some_and(|stats| stats.suspended_count as i64 == run_count))
    })
    .await
}

/// What `run_count` suspended runs cost while idle and during a deploy, and how soon a signal
/// resumes one.
pub async fn measure_suspended_runs(run_count: i64) -> Result<String> {
    let mut system = start_system().await?;
    let idle_traffic = measure_idle_traffic().await?;
    let idle_memory = format_memory(&system, "VmRSS")?;
    let initial_redis_bytes: f64 = harness::read_redis_info("used_memory").await?;
    let started_at = Instant::now();
    let mut run_ids = Vec::new();
    for batch in split_into_batches(run_count, 1_000) {
        run_ids.extend(system.client.start_all(AWAIT_SIGNAL, batch.map(Input::new)).await?);
    }
    wait_until_suspended(&system, run_count).await?;
    let throughput = format_throughput(run_count, started_at);
    tokio::time::sleep(3 * IDLE_DURATION).await;
    let traffic = measure_idle_traffic().await?;
    let memory = format_memory(&system, "VmRSS")?;
    let redis_bytes = harness::read_redis_info::<f64>("used_memory").await? - initial_redis_bytes;

    system.stop_processes().await?;
    system.start_worker(&[(FEATURES_VARIABLE, "1")]).await?;
    tokio::time::sleep(IDLE_DURATION).await;
    let count_attempts = async |count, run: Run| Ok(count + i64::from(run.attempt));
    let attempt_count = system.client.list(Filter::default()).try_fold(0, count_attempts).await?;
    check_equal("the number of attempts after the deploy", attempt_count, run_count)?;

    let (mut signal_latencies_ms, mut run_latencies_ms) = (Vec::new(), Vec::new());
    for run_id in run_ids.into_iter().take(LATENCY_SAMPLE_COUNT) {
        let sent_at = SystemTime::now();
        system.client.send_signal(run_id, "decision", true).await?;
        let Outcome::Succeeded(resumed_at) = system.client.wait(run_id).await? else {
            return Err("a signalled run did not succeed".into());
        };
        signal_latencies_ms.push(resumed_at.duration_since(sent_at)?.as_secs_f64() * 1e3);
        let started_at = Instant::now();
        system.client.call(ADD, Input::new(0)).await?;
        run_latencies_ms.push(started_at.elapsed().as_secs_f64() * 1e3);
    }
    Ok(format!(
        "suspended in {throughput}; worker {memory} (idle {idle_memory}); {:.0} bytes per run; idle \
         traffic {traffic:.0} B/s (with no run {idle_traffic:.0} B/s); a deploy executed none; \
         signal to resumed code {:.2} ms (latency {:.2} ms)",
        redis_bytes / run_count as f64,
        compute_median(signal_latencies_ms),
        compute_median(run_latencies_ms),
    ))
}

/// The time of a step beside that of a call, and the time to replay `step_count` steps.
pub async fn measure_steps(step_count: i64) -> Result<String> {
    let system = start_system().await?;
    let call_ms = system.client.call(MEASURE_CALLS, 1_000).await?;
    let (step_ms, replay_ms) = system.client.call(MEASURE_STEPS, step_count).await?;
    Ok(format!("step {step_ms:.2} ms (call {call_ms:.2} ms); all replayed in {replay_ms:.0} ms"))
}

/// Signals each of `run_count` suspended runs, and waits for them.
pub async fn measure_signals(run_count: i64) -> Result<String> {
    let system = start_system().await?;
    let run_ids = system.client.start_all(AWAIT_SIGNAL, (0..run_count).map(Input::new)).await?;
    wait_until_suspended(&system, run_count).await?;
    let started_at = Instant::now();
    stream::iter(&run_ids)
        .map(|run_id| system.client.send_signal(*run_id, "decision", true).into_future())
        .buffer_unordered(1_000)
        .try_for_each(async |_| Ok(()))
        .await?;
    wait_for_success(&system, run_ids).await?;
    Ok(format_throughput(run_count, started_at))
}

/// Retries a run that failed after `child_count` children had succeeded.
pub async fn measure_retry(child_count: i64) -> Result<String> {
    let system = start_system().await?;
    let client = &system.client;
    let run_id = client.start(FAIL_AFTER_CHILDREN, child_count).await?;
    check_condition(
        matches!(client.wait(run_id).await?, Outcome::Failed(_)),
        "the run did not fail",
    )?;
    client.set_param(run_id, "is_fixed", true).await?;
    let started_at = Instant::now();
    wait_for_success(&system, vec![client.retry(run_id).await?]).await?;
    let throughput = format_throughput(child_count, started_at);
    let stats = client.inspect().get_activity_stats().await?;
    check_equal(
        "the number of executed children",
        stats[ADD.name()].succeeded_count as i64,
        child_count,
    )?;
    Ok(throughput)
}
