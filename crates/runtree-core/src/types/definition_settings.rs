//! The structured settings of a [`Definition`](super::Definition). Fields are stored by position:
//! add new ones last.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{HOUR_MS, Json, Millis, string_enum, to_millis};

/// How failed attempts are retried.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Retries {
    /// How many attempts may fail before the run does. Default: 1, which means no retry.
    pub attempts: u32,
    /// The delay before the first retry. It doubles with each retry, up to an hour or its initial
    /// value, whichever is longer. Random jitter adds up to a quarter. Default: 1 s.
    pub backoff: Duration,
}

impl Retries {
    /// No retries.
    pub const DEFAULT: Self = Self { attempts: 1, backoff: Duration::from_secs(1) };

    /// Computes the exponential back-off after `failure_count` failures, plus `jitter` 1024ths of
    /// it. Returns `None` if no attempt remains.
    pub(crate) fn compute_backoff_ms(&self, failure_count: u32, jitter: u8) -> Option<Millis> {
        if failure_count >= self.attempts {
            return None;
        }
        let initial_ms = to_millis(self.backoff);
        let doubling_count = failure_count.saturating_sub(1).min(32);
        let backoff_ms =
            initial_ms.saturating_mul(1 << doubling_count).min(initial_ms.max(HOUR_MS));
        Some(backoff_ms + backoff_ms.saturating_mul(jitter.into()) / 1024)
    }
}

/// A concurrency limit: how many runs of an activity may be in progress across all workers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Limit {
    /// The maximum number of concurrent runs, from 1 to 10,000.
    pub running: u32,
    /// Applies the limit separately to each value of this field, such as `input.customer.id`.
    #[serde(default)]
    pub per: Option<String>,
}

impl Limit {
    const MAX_RUNNING: u32 = 10_000;

    /// Allows `running` concurrent runs: in total, or for each value of the field `per`, such as
    /// `input.customer`.
    pub fn new(running: u32, per: Option<&str>) -> Self {
        Self { running, per: per.map(Into::into) }
    }

    pub(super) fn validate(&self) -> Result<(), String> {
        if !(1..=Self::MAX_RUNNING).contains(&self.running) {
            return Err(format!(
                "limit.running must be from 1 to {}, got {}",
                Self::MAX_RUNNING,
                self.running
            ));
        }
        if let Some(path) = &self.per
            && (path.split('.').next() != Some("input") || path.split('.').any(str::is_empty))
        {
            return Err(format!("limit.per must be a path such as input.customer, got {path:?}"));
        }
        Ok(())
    }
}

/// A rate limit: how often an activity's attempts may start across all workers. They are evenly
/// spaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Rate {
    /// The number of attempts in each period.
    pub runs: u32,
    /// The length of the period.
    pub per: Duration,
}

impl Rate {
    /// Allows `runs` attempts in each period of length `per`.
    pub const fn new(runs: u32, per: Duration) -> Self {
        Self { runs, per }
    }

    pub(super) fn validate(self) -> Result<(), String> {
        if self.runs > 0 && !self.per.is_zero() {
            return Ok(());
        }
        Err(format!("rate must be greater than 0, got {} per {:?}", self.runs, self.per))
    }

    /// Returns the time between two attempts. The cap prevents overflow in sums with timestamps.
    pub(crate) fn get_interval_micros(self) -> u64 {
        self.per.as_micros().div_ceil(self.runs.max(1).into()).clamp(1, 1 << 60) as u64
    }
}

// The variant names are stored, in snake case.
/// The lifetime of an activity's instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum KeepActive {
    /// One instance serves all of one parent's calls, until that parent ends.
    Sequence,
    /// Instances are pooled until `idle_timeout` elapses or the worker stops.
    Worker,
}

string_enum! {
    /// What a parent does when a later attempt requests a child with a changed input.
    #[derive(Default)]
    OnInputChange {
        /// The parent stays pending until it is resumed.
        #[default]
        Block = "block",
        /// The request creates another child.
        StartNew = "start_new",
    }
}

/// The activities of a flow, by name, and its options.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct FlowPlan {
    /// The activity that runs for each item.
    pub each: String,
    /// The activity that runs once, before any item.
    pub before: Option<String>,
    /// The activity that runs once after the flow run ends, whatever its status.
    pub after: Option<String>,
    /// The activity that returns the items page by page, unless the submitter provides them.
    pub source: Option<String>,
    /// A JSON object of default options, into which a run's own options are merged.
    pub options: Json,
    /// The inbox whose items the flow consumes until it is cancelled. An alternative to `source`.
    pub inbox: Option<String>,
}

impl FlowPlan {
    /// Creates a flow with no hooks, source or options.
    pub fn new(each: impl Into<String>) -> Self {
        Self {
            each: each.into(),
            before: None,
            after: None,
            source: None,
            options: Json::empty(),
            inbox: None,
        }
    }

    /// Iterates over `each`, `before`, `after` and `source`, skipping those that are not set.
    pub fn activity_names_mut(&mut self) -> impl Iterator<Item = &mut String> {
        std::iter::once(&mut self.each)
            .chain(&mut self.before)
            .chain(&mut self.after)
            .chain(&mut self.source)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backoff_doubles_up_to_a_cap_until_attempts_are_exhausted() {
        let retries = Retries { attempts: 100, ..Retries::DEFAULT };
        let delays = [1, 2, 3].map(|failure_count| retries.compute_backoff_ms(failure_count, 0));
        assert_eq!(delays, [1000, 2000, 4000].map(Some));
        assert_eq!(retries.compute_backoff_ms(1, 255), Some(1249));
        assert_eq!(retries.compute_backoff_ms(99, 0), Some(3_600_000));
        assert_eq!(retries.compute_backoff_ms(100, 0), None);
    }
}
