//! The intervals in which a started run was not executing, for timelines and deadlock detection.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Run;
use crate::types::{Id, Millis};

/// A shorter interval is discarded, so that the records of fast runs stay small.
const MIN_INTERVAL_MS: Millis = 25;
/// Bounds the size of a record. Beyond it, the two closest intervals are merged.
const MAX_INTERVAL_COUNT: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdleInterval {
    /// The run was waiting for other runs, as opposed to being between attempts.
    pub is_wait: bool,
    pub started_at: Millis,
    /// `None` while the interval is open.
    pub ended_at: Option<Millis>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdleIntervals {
    /// In chronological order. Only the last can be open.
    pub intervals: Vec<IdleInterval>,
    /// The first of the runs that the run is waiting for.
    pub awaited_run_id: Option<Id>,
    /// Its outstanding waits, once they have lasted long enough to be checked for a deadlock.
    #[serde(default)]
    pub waits: Option<Box<WaitSet>>,
    /// The signals that it is waiting for.
    #[serde(default)]
    pub signal_names: Vec<Arc<str>>,
    /// The earliest deadline of its sleeps and its waits.
    #[serde(default)]
    pub deadline: Option<Millis>,
}

/// The outstanding waits of an attempt, none of which has a timeout.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct WaitSet {
    /// For each wait, some of its unfinished targets. A subset can hide a cycle until the other
    /// targets have ended, but never shows a false one.
    pub targets: Vec<Vec<Id>>,
    pub priority: VictimPriority,
}

/// Which wait of a cycle fails: one with the highest priority. Every cycle passes through a limit
/// or through a wait on a run that is not a child, so others need never fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum VictimPriority {
    #[serde(rename = "Never")]
    Never,
    #[serde(rename = "HoldsPermit")]
    HoldsPermit,
    #[serde(rename = "WaitsOnNonChild")]
    WaitsOnNonChild,
}

impl Run {
    pub fn get_wait_set(&self) -> Option<&WaitSet> {
        self.idle_intervals.as_ref()?.waits.as_deref()
    }

    pub(crate) fn set_wait_set(&mut self, waits: Option<WaitSet>) {
        self.idle_intervals.get_or_insert_default().waits = waits.map(Box::new);
    }

    /// Opens an interval in which the attempt waits for `awaited_run_id` or other runs.
    pub(crate) fn begin_wait_interval(&mut self, now: Millis, awaited_run_id: Option<Id>) {
        self.begin_idle_interval(now, true).awaited_run_id = awaited_run_id;
    }

    /// Opens an interval that lasts until the next attempt is claimed.
    pub(crate) fn begin_retry_interval(&mut self, now: Millis) {
        self.begin_idle_interval(now, false);
    }

    fn begin_idle_interval(&mut self, now: Millis, is_wait: bool) -> &mut IdleIntervals {
        self.end_idle_interval(now);
        self.is_waiting = is_wait;
        let idle = self.idle_intervals.get_or_insert_default();
        // Many waiting runs stay in memory, so the list has no spare capacity.
        idle.intervals.reserve_exact(1);
        idle.intervals.push(IdleInterval { is_wait, started_at: now, ended_at: None });
        idle
    }

    /// Closes the open interval, if there is one, and clears the run's waits.
    pub(crate) fn end_idle_interval(&mut self, now: Millis) {
        self.is_waiting = false;
        let Some(idle) = self.idle_intervals.take() else { return };
        let mut intervals = idle.intervals;
        if let Some(open) = intervals.pop_if(|interval| interval.ended_at.is_none())
            && now >= open.started_at + MIN_INTERVAL_MS
        {
            intervals.push(IdleInterval { ended_at: Some(now), ..open });
        }
        if intervals.len() > MAX_INTERVAL_COUNT {
            merge_closest_intervals(&mut intervals, now);
        }
        if !intervals.is_empty() {
            let idle = IdleIntervals { intervals, ..IdleIntervals::default() };
            self.idle_intervals = Some(Box::new(idle));
        }
    }
}

/// Merges the two adjacent intervals with the smallest gap, preferring two of the same kind.
fn merge_closest_intervals(intervals: &mut Vec<IdleInterval>, now: Millis) {
    let closest_index = (1..intervals.len()).min_by_key(|index| {
        let earlier = intervals[index - 1];
        let later = intervals[*index];
        let gap_ms = later.started_at.saturating_sub(earlier.ended_at.unwrap_or(now));
        (earlier.is_wait != later.is_wait, gap_ms)
    });
    if let Some(index) = closest_index {
        let later = intervals.remove(index);
        intervals[index - 1].ended_at = later.ended_at;
    }
}
