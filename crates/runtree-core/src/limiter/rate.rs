//! Rate limiting with the generic cell rate algorithm (GCRA).
//!
//! The state is one theoretical arrival time, [`LimiterState::next_admission_micros`]. Each
//! admitted run advances it by the rate's interval.

use std::sync::Arc;

use crate::{
    schema::{LimiterState, Run},
    types::{Millis, Rate, Status},
};

const MICROS_PER_MS: u64 = 1_000;
/// An evaluation that is at most this late still admits the runs that were due in the meantime, so
/// that timer latency does not lower the rate.
const BURST_TOLERANCE_MICROS: u64 = 50_000;
/// Admitted runs that no worker has claimed are limited to this much time's worth, because workers
/// would otherwise start the backlog all at once.
const ADMISSION_WINDOW_MICROS: u64 = 100_000;
/// How often a limiter with unclaimed permits is evaluated.
const POLL_INTERVAL_MS: Millis = 20;

impl LimiterState {
    /// Delays the next admission if a run was claimed late, so that the interval counts from its
    /// start, and brings it forward if `rate` has been raised or removed. Call it before
    /// [`LimiterState::remove_released_permits`], with the same `holders`.
    pub fn update_next_admission_time(
        &mut self,
        rate: Option<Rate>,
        now: Millis,
        holders: &[Option<Arc<Run>>],
    ) {
        let Some(rate) = rate else {
            self.next_admission_micros = 0;
            return;
        };
        let interval_micros = rate.get_interval_micros();
        let latest_start = holders
            .iter()
            .flatten()
            .filter(|run| run.status != Status::Pending)
            // A run records the start of its first attempt only.
            .filter_map(|run| if run.attempt > 1 { Some(now) } else { run.started_at })
            .max();
        if let Some(started_at) = latest_start {
            let earliest_micros = (started_at * MICROS_PER_MS + interval_micros)
                .saturating_sub(BURST_TOLERANCE_MICROS);
            self.next_admission_micros = self.next_admission_micros.max(earliest_micros);
        }
        let latest_micros = now * MICROS_PER_MS + interval_micros + BURST_TOLERANCE_MICROS;
        self.next_admission_micros = self.next_admission_micros.min(latest_micros);
    }

    /// Returns the theoretical arrival time, or `now` if that is older than the burst tolerance.
    fn get_arrival_time_micros(&self, now: Millis) -> u64 {
        let now_micros = now * MICROS_PER_MS;
        if self.next_admission_micros + BURST_TOLERANCE_MICROS >= now_micros {
            self.next_admission_micros
        } else {
            now_micros
        }
    }

    /// Counts the runs that `rate` can admit at `now`.
    pub fn count_available_tokens(&self, rate: Rate, now: Millis) -> usize {
        let interval_micros = rate.get_interval_micros();
        let token_count = (now * MICROS_PER_MS)
            .checked_sub(self.get_arrival_time_micros(now))
            .map_or(0, |elapsed_micros| elapsed_micros / interval_micros + 1);
        let window_size = (ADMISSION_WINDOW_MICROS / interval_micros).max(1);
        token_count.min(window_size.saturating_sub(self.permits.len() as u64)) as usize
    }

    pub fn consume_tokens(&mut self, rate: Rate, now: Millis, token_count: usize) {
        if token_count > 0 {
            self.next_admission_micros =
                self.get_arrival_time_micros(now) + rate.get_interval_micros() * token_count as u64;
        }
    }

    /// Returns when a rate limiter must next be evaluated, or `None` if it is idle.
    pub fn get_next_check_time(&self, now: Millis) -> Option<Millis> {
        let next_admission_at = self.next_admission_micros.div_ceil(MICROS_PER_MS);
        if next_admission_at > now {
            Some(next_admission_at)
        } else if self.permits.is_empty() {
            None
        } else {
            // The time is aligned, so that concurrent coordinators write the same index entry.
            Some((now + 1).next_multiple_of(POLL_INTERVAL_MS))
        }
    }
}
