//! The six workloads, and the [`System`] trait through which they drive each job system.

use std::{ops::Range, time::Instant};

use futures_util::future::try_join_all;
use runtree::Result;
use serde::{Deserialize, Serialize};

use crate::harness::{check_equal, compute_median};

/// The number of children of each parent in the `family` workload.
pub const CHILD_COUNT: i64 = 10;
/// The number of concurrent callers in the `single` workload.
const CALLER_COUNT: i64 = 64;
/// The number of runs in one bulk submission.
const BATCH_SIZE: i64 = 1_000;

/// The input of a run, whose output is `number + 5`. It is about 100 bytes as JSON.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Input {
    #[serde(rename = "n")]
    pub number: i64,
    #[serde(rename = "pad")]
    pub padding: String,
}

impl Input {
    pub fn new(number: i64) -> Self {
        Self { number, padding: "x".repeat(80) }
    }
}

/// A job system under measurement.
pub trait System {
    /// Submits a root run for each of `numbers`, and returns once they are durable.
    async fn submit_roots(&self, workload: Workload, numbers: Range<i64>) -> Result;
    /// Waits until `run_count` results are stored, and returns the time at which that happened.
    async fn wait_for_results(&self, run_count: i64) -> Result<Instant>;
    /// Returns the output of every run. Call it after `wait_for_results`.
    async fn read_outputs(&self) -> Result<Vec<i64>>;
    /// Submits one run and waits for its output.
    async fn submit_and_wait(&self, number: i64) -> Result<i64>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Workload {
    /// Runs that are submitted in batches
    Bulk,
    /// Runs that concurrent callers submit one at a time
    Single,
    /// Parents that each start ten children and wait for them
    Family,
    /// Parents that each queue one child
    Follow,
    /// The time to submit one run and receive its output, on an idle system
    Latency,
    /// The time for a parent to call one child
    Call,
}

impl Workload {
    pub fn format_name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// Whether its unit is milliseconds per run. Otherwise it is runs per second.
    pub fn measures_latency(self) -> bool {
        matches!(self, Self::Latency | Self::Call)
    }

    pub fn format_value(self, value: f64) -> String {
        if self.measures_latency() { format!("{value:.2} ms") } else { format!("{value:.0}/s") }
    }

    /// Returns the number of root runs in a full-size pass.
    pub fn get_root_count(self) -> i64 {
        match self {
            Self::Bulk => 200_000,
            Self::Single => 128_000,
            Self::Family => 10_000,
            Self::Follow => 50_000,
            Self::Latency | Self::Call => 2_000,
        }
    }

    fn count_runs_per_root(self) -> i64 {
        match self {
            Self::Family => 1 + CHILD_COUNT,
            Self::Follow => 2,
            _ => 1,
        }
    }

    /// Returns the expected sum of the outputs of all runs. Each output is the root's number plus
    /// five, except that a `family` parent returns the sum of its children's outputs.
    fn compute_expected_sum(self, root_count: i64) -> i64 {
        let multiplier =
            if self == Self::Family { 2 * CHILD_COUNT } else { self.count_runs_per_root() };
        multiplier * sum_expected_outputs(root_count)
    }

    /// Runs one pass, checks every output, and returns the measurement in the workload's unit.
    pub async fn measure_system(self, system: &impl System, root_count: i64) -> Result<f64> {
        if self.measures_latency() {
            measure_latency(system, root_count).await
        } else {
            self.measure_throughput(system, root_count).await
        }
    }

    async fn measure_throughput(self, system: &impl System, root_count: i64) -> Result<f64> {
        let started_at = Instant::now();
        let run_count = root_count * self.count_runs_per_root();
        if self == Self::Single {
            let run_caller = async |first_number| -> Result {
                for number in (first_number..root_count).step_by(CALLER_COUNT as usize) {
                    system.submit_roots(self, number..number + 1).await?;
                }
                Ok(())
            };
            try_join_all((0..CALLER_COUNT).map(run_caller)).await?;
        } else {
            let batch_size =
                if self == Self::Family { BATCH_SIZE / CHILD_COUNT } else { BATCH_SIZE };
            for batch in split_into_batches(root_count, batch_size) {
                system.submit_roots(self, batch).await?;
            }
        }
        let finished_at = system.wait_for_results(run_count).await?;
        let outputs = system.read_outputs().await?;
        check_equal("the result count", outputs.len() as i64, run_count)?;
        check_equal("the output sum", outputs.iter().sum(), self.compute_expected_sum(root_count))?;
        Ok(run_count as f64 / finished_at.duration_since(started_at).as_secs_f64())
    }
}

/// Returns the median round-trip time in milliseconds.
async fn measure_latency(system: &impl System, run_count: i64) -> Result<f64> {
    let mut latencies_ms = Vec::new();
    for number in 0..run_count {
        let started_at = Instant::now();
        check_equal("the output", system.submit_and_wait(number).await?, number + 5)?;
        latencies_ms.push(started_at.elapsed().as_secs_f64() * 1e3);
    }
    Ok(compute_median(latencies_ms))
}

/// Returns the sum of the outputs for the input numbers `0..run_count`.
pub fn sum_expected_outputs(run_count: i64) -> i64 {
    (5..run_count + 5).sum()
}

/// Splits `0..count` into consecutive ranges of at most `batch_size` numbers.
pub fn split_into_batches(count: i64, batch_size: i64) -> impl Iterator<Item = Range<i64>> {
    (0..count).step_by(batch_size as usize).map(move |start| start..count.min(start + batch_size))
}
