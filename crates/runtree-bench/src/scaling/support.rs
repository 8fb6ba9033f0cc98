//! Helpers that several scaling cases use.

use std::{process::Stdio, time::Instant};

use runtree::{Json, Outcome, Result, RunId};

use crate::{
    harness::{self, check_condition, check_equal},
    systems::runtree::Runtree,
    workload::Input,
};

/// Formats the time since `started_at`, and `count` divided by that time.
pub fn format_throughput(count: i64, started_at: Instant) -> String {
    let seconds = started_at.elapsed().as_secs_f64();
    format!("{seconds:.2} s, {:.0}/s", count as f64 / seconds)
}

/// Formats a memory `field` of the first process, which is normally the worker.
pub fn format_memory(system: &Runtree, field: &str) -> Result<String> {
    Ok(format!("{:.1} MB", harness::read_memory_bytes(&system.processes[0], field)? / 1e6))
}

/// Formats the peak resident set size of the first process.
pub fn format_peak_memory(system: &Runtree) -> Result<String> {
    format_memory(system, "VmHWM")
}

/// Encodes the inputs with the numbers `0..count`.
pub fn encode_inputs(count: i64) -> Result<Vec<Json>> {
    Ok((0..count).map(|number| Json::encode(&Input::new(number))).collect::<Result<_, _>>()?)
}

/// Waits for `run_ids`, and returns an error unless all succeed.
pub async fn wait_for_success<O>(system: &Runtree, run_ids: Vec<RunId<O>>) -> Result {
    let outcomes = system.client.wait_all(run_ids.into_iter().map(RunId::cast::<Json>)).await?;
    let have_succeeded = outcomes.iter().all(|outcome| matches!(outcome, Outcome::Succeeded(_)));
    check_condition(have_succeeded, "a run did not succeed")
}

/// Runs the `runtree` command line, and returns the lines of its standard output.
pub async fn run_cli(system: &Runtree, arguments: &[&str]) -> Result<Vec<String>> {
    let output = system.build_command()?.args(arguments).stderr(Stdio::inherit()).output().await?;
    if !output.status.success() {
        return Err(format!("`runtree {}` failed: {}", arguments.join(" "), output.status).into());
    }
    Ok(String::from_utf8(output.stdout)?.lines().map(Into::into).collect())
}

/// As `run_cli`, but checks the number of lines and returns the formatted duration.
pub async fn measure_cli(
    system: &Runtree,
    arguments: &[&str],
    expected_line_count: i64,
) -> Result<String> {
    let started_at = Instant::now();
    let line_count = run_cli(system, arguments).await?.len() as i64;
    check_equal("the line count", line_count, expected_line_count)?;
    Ok(format!("{:.3} s", started_at.elapsed().as_secs_f64()))
}
