//! Samples each activity's statistics for the dashboard's sparklines.
//!
//! The state store has only current totals, so each server process keeps its own history in memory.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use parking_lot::Mutex;
use runtree::{Client, inspect::ActivityStats};
use tokio::time::{Instant, MissedTickBehavior};

const SAMPLE_INTERVAL: Duration = Duration::from_secs(5);
/// Five minutes at [`SAMPLE_INTERVAL`], including both endpoints.
const MAX_SAMPLE_COUNT: usize = 61;
/// One minute at [`SAMPLE_INTERVAL`], including both endpoints.
pub(crate) const ONE_MINUTE_SAMPLE_COUNT: usize = 13;
/// The minimum divisor of a rate, which prevents division by zero.
const MIN_RATE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
struct Sample {
    sampled_at: Instant,
    backlog: u64,
    ended_total: u64,
    failed_total: u64,
}

impl Sample {
    fn from_stats(stats: &ActivityStats) -> Self {
        Self {
            sampled_at: Instant::now(),
            backlog: stats.pending_count,
            ended_total: stats.succeeded_count + stats.failed_count + stats.cancelled_count,
            failed_total: stats.failed_count,
        }
    }
}

#[derive(Default)]
pub(crate) struct MetricsSampler {
    /// Each activity's samples, oldest first.
    samples_by_activity: Mutex<HashMap<String, VecDeque<Sample>>>,
}

impl MetricsSampler {
    /// Samples every activity each [`SAMPLE_INTERVAL`], until the future is dropped. A failed read
    /// skips that sample.
    pub async fn run_sampling_loop(&self, client: &Client) {
        let mut interval = tokio::time::interval(SAMPLE_INTERVAL);
        interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            interval.tick().await;
            for (activity, stats) in client.inspect().get_activity_stats().await.unwrap_or_default()
            {
                let mut samples_by_activity = self.samples_by_activity.lock();
                let samples = samples_by_activity.entry(activity).or_default();
                if samples.len() == MAX_SAMPLE_COUNT {
                    samples.pop_front();
                }
                samples.push_back(Sample::from_stats(&stats));
            }
        }
    }

    /// Returns the stored samples of `activity`, followed by a sample of `current_stats`.
    pub fn get_time_series(&self, activity: &str, current_stats: &ActivityStats) -> TimeSeries {
        let stored_samples = self.samples_by_activity.lock().get(activity).cloned();
        let mut samples = Vec::from(stored_samples.unwrap_or_default());
        // Omit a very recent sample, because a rate over a short interval is noisy.
        if samples.len() > 1 {
            samples.pop_if(|sample| sample.sampled_at.elapsed() < SAMPLE_INTERVAL / 2);
        }
        samples.push(Sample::from_stats(current_stats));
        TimeSeries { samples }
    }
}

/// The recent history of one activity.
pub(crate) struct TimeSeries {
    /// Oldest first. Never empty: the last sample is the current state.
    samples: Vec<Sample>,
}

impl TimeSeries {
    /// Returns the number of runs that ended per second, averaged over the last minute.
    pub fn compute_throughput(&self) -> f64 {
        let first_index = self.samples.len().saturating_sub(ONE_MINUTE_SAMPLE_COUNT);
        let last_index = self.samples.len() - 1;
        compute_rate(&self.samples[first_index], &self.samples[last_index], |sample| {
            sample.ended_total
        })
    }

    pub fn get_backlog_values(&self) -> Vec<f64> {
        self.samples.iter().map(|sample| sample.backlog as f64).collect()
    }

    /// Returns the number of runs that ended per second, for each interval between two samples.
    pub fn compute_end_rates(&self) -> Vec<f64> {
        self.compute_rates(|sample| sample.ended_total)
    }

    /// Returns the number of runs that failed per second, for each interval between two samples.
    pub fn compute_failure_rates(&self) -> Vec<f64> {
        self.compute_rates(|sample| sample.failed_total)
    }

    fn compute_rates(&self, get_total: fn(&Sample) -> u64) -> Vec<f64> {
        self.samples
            .array_windows()
            .map(|[start, end]| compute_rate(start, end, get_total))
            .collect()
    }
}

/// Returns the increase per second of the counter that `get_total` selects.
fn compute_rate(start: &Sample, end: &Sample, get_total: fn(&Sample) -> u64) -> f64 {
    let increase = get_total(end).saturating_sub(get_total(start));
    let interval = (end.sampled_at - start.sampled_at).max(MIN_RATE_INTERVAL);
    increase as f64 / interval.as_secs_f64()
}
