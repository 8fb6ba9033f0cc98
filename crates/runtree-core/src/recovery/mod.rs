//! Crash recovery: whether a run whose worker was lost is executed again.
//!
//! Any run of a crashed worker may have caused the crash, a waiting one too, so the cause is found
//! by adaptive group testing. After one crash all run again at full concurrency. After a repeated
//! one they are quarantined: a worker starts a fraction of them, and then no other quarantined
//! run for a window that is a little longer than they lasted before. Those that outlast their
//! window are cleared. A run fails only if its worker is lost during an exclusive window, in which
//! no other run has started.
//!
//! A crash late in a wait cannot be tested in a window. After a repeated one, the waiting runs are
//! suspended for random periods, so that only the culprit keeps losing its worker at the same age.

pub use crate::schema::RecoveryState;
use crate::{
    schema::{Run, WaitLosses},
    types::{Definition, Failure, FailureKind, Id, Millis, hash_parts},
};

/// The consecutive crashes from which a run is quarantined.
const QUARANTINE_CRASH_COUNT: u32 = 2;
/// The quarantined runs of one crash are tested in this many groups. With the default `recoveries`,
/// a culprit among up to 256 runs, the square of this, is executed four times.
pub const QUARANTINE_GROUP_COUNT: usize = 16;
const MIN_WINDOW_MS: Millis = 1_000;
/// Bounds the delay of other runs. It doubles with each crash beyond the default `recoveries`, so
/// that a run which crashes later than this is identified too.
const INITIAL_MAX_WINDOW_MS: Millis = 20_000;
/// No window is long enough to test an attempt that lasted longer than this.
const MAX_TESTED_DURATION_MS: Millis = 5 * 60 * 1_000;

/// The consecutive late losses at one age from which a waiting run's restarts are staggered.
const STAGGER_LOSS_COUNT: u32 = 2;
/// The number of start times among which a staggered run gets one at random.
const STAGGER_SLOT_COUNT: u64 = 8;
/// A waiting run fails at this many consecutive late losses at one age. For a healthy run, that
/// takes the culprit's start time in each of the staggered rounds.
const MAX_SAME_AGE_LOSSES: u32 = 10;
/// After this many late losses at any age, a run is suspended whenever it waits.
const MAX_LATE_WAIT_LOSSES: u32 = 30;

impl WaitLosses {
    fn is_culprit(&self) -> bool {
        self.same_age_count >= MAX_SAME_AGE_LOSSES
    }

    /// Records the loss of a waiting attempt of `run_id` at the age `age_ms`.
    fn record_loss(&mut self, run_id: Id, age_ms: Millis, now: Millis) {
        let is_same_age = age_ms.abs_diff(self.last_age_ms) <= self.last_age_ms / 8;
        self.same_age_count = if is_same_age { self.same_age_count + 1 } else { 1 };
        self.total_count += 1;
        self.last_age_ms = age_ms;
        if self.total_count >= MAX_LATE_WAIT_LOSSES {
            self.suspend_until = Millis::MAX;
        } else if self.same_age_count >= STAGGER_LOSS_COUNT {
            let hash = hash_parts([&run_id.as_bytes()[..], &self.total_count.to_be_bytes()]);
            // Adjacent slots are further apart than ages that count as the same.
            self.suspend_until = now + u64::from(hash[0]) % STAGGER_SLOT_COUNT * (age_ms / 3);
        }
    }
}

impl RecoveryState {
    /// Returns the length of the run's next test window.
    pub fn get_window_ms(&self) -> Millis {
        let doubling_count =
            self.crash_count.saturating_sub(Definition::DEFAULT_RECOVERIES).min(16);
        self.required_window_ms.clamp(MIN_WINDOW_MS, INITIAL_MAX_WINDOW_MS << doubling_count)
    }

    /// Whether a crash in an exclusive window would fail the run.
    pub fn is_last_recovery(&self, recoveries: u32) -> bool {
        self.crash_count >= recoveries.max(Definition::DEFAULT_RECOVERIES)
    }
}

/// Records that the worker of a running `run` has crashed, by `crashed_by` at the latest. Returns
/// whether the run may be executed again.
pub(crate) fn record_crash(run: &mut Run, crashed_by: Millis) -> bool {
    let recoveries = match &run.owner {
        Some(owner) if !run.is_built_in() => owner.recoveries,
        // A flow's run executes no user code while it waits.
        _ if run.is_waiting => return true,
        _ => Definition::DEFAULT_RECOVERIES,
    };
    let claimed_at = match (run.metadata().recovery, run.started_at) {
        (Some(recovery), _) => recovery.claimed_at,
        (None, Some(started_at)) => started_at.max(run.due_at),
        (None, None) => run.due_at,
    };
    let duration_ms = crashed_by.saturating_sub(claimed_at);
    let was_executing = !run.is_waiting;
    let mut recovery = run.metadata().recovery.unwrap_or_default();
    let mut is_culprit = recovery.is_exclusive && recovery.is_last_recovery(recoveries);

    recovery.is_exclusive = false;
    if duration_ms > MAX_TESTED_DURATION_MS {
        recovery.crash_count = 1;
        recovery.required_window_ms = 0;
        recovery.late_loss_count += u32::from(was_executing);
        if !was_executing {
            recovery.late_wait_losses.record_loss(run.id, duration_ms, crashed_by);
            is_culprit |= recovery.late_wait_losses.is_culprit();
        }
    } else {
        recovery.crash_count += 1;
        let window_ms = duration_ms + duration_ms / 4 + MIN_WINDOW_MS / 2;
        recovery.required_window_ms = recovery.required_window_ms.max(window_ms);
    }
    run.worker_loss_count += u32::from(was_executing);
    run.is_quarantined = recovery.crash_count >= QUARANTINE_CRASH_COUNT;
    run.metadata_mut().recovery = Some(recovery);

    // Fewer recoveries than the default are too few for group testing, so every loss of an
    // executing attempt counts.
    let counted_losses = if recoveries < Definition::DEFAULT_RECOVERIES {
        run.worker_loss_count
    } else {
        recovery.late_loss_count
    };
    !is_culprit && counted_losses <= recoveries
}

/// Ends a run's quarantine. `has_returned` means that its attempt has ended without a crash.
pub(crate) fn end_quarantine(run: &mut Run, has_returned: bool) {
    run.is_quarantined = false;
    if let Some(recovery) = run.metadata.as_mut().and_then(|metadata| metadata.recovery.as_mut()) {
        recovery.is_exclusive = false;
        if has_returned || recovery.get_window_ms() >= recovery.required_window_ms {
            recovery.crash_count = 0;
        }
    }
}

/// Sets the `worker_lost` error of a `run` that will not be executed again. `worker_event` says
/// what happened to its worker, such as "stopped".
pub(crate) fn set_interruption_error(run: &mut Run, worker_event: &str) {
    let Some(owner) = &run.owner else { return };
    let worker_name = &owner.worker_name;
    let message = if run.is_at_most_once() {
        format!(
            "its worker, {worker_name}, {worker_event} after its code may have begun, and \
             recoveries is 0; check whether its effect took place before you retry it"
        )
    } else {
        let recovery = run.metadata().recovery.unwrap_or_default();
        let loss_count =
            recovery.crash_count.max(run.worker_loss_count + recovery.late_wait_losses.total_count);
        format!(
            "its worker, {worker_name}, {worker_event} while it ran; it has lost {loss_count} \
             workers in total, and recoveries is {}",
            owner.recoveries
        )
    };
    run.error = Some(Box::new(Failure::new(FailureKind::WorkerLost, message)));
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE_MS: Millis = 60_000;

    /// Simulates one worker with waiting runs, of which the first crashes the worker at the age
    /// that `get_crash_age` gives. Returns the losses of each, once the first stops crashing it.
    fn simulate_late_crashes(
        run_count: u32,
        mut get_crash_age: impl FnMut() -> Millis,
    ) -> Vec<WaitLosses> {
        let mut runs = Vec::from_iter(
            (0..run_count)
                .map(|index| (Id::from_name_parts(&[&index.to_string()]), WaitLosses::default())),
        );
        let mut now = 0;
        while let (_, culprit) = runs[0]
            && !culprit.is_culprit()
            && culprit.suspend_until != Millis::MAX
        {
            let restarted_at = now;
            now = restarted_at.max(culprit.suspend_until) + get_crash_age();
            for (run_id, losses) in &mut runs {
                let age_ms = now.saturating_sub(restarted_at.max(losses.suspend_until));
                if age_ms > MAX_TESTED_DURATION_MS {
                    losses.record_loss(*run_id, age_ms, now);
                }
            }
        }
        runs.into_iter().map(|(_, losses)| losses).collect()
    }

    #[test]
    fn a_late_crash_in_a_wait_fails_only_its_culprit() {
        let mut jitter_ms = (0..).map(|index| index % 3 * 20_000);
        let losses = simulate_late_crashes(10_000, || 20 * MINUTE_MS + jitter_ms.next().unwrap());
        assert!(losses[0].is_culprit());
        assert_eq!(losses[0].total_count, MAX_SAME_AGE_LOSSES);
        assert!(losses[1..].iter().all(|neighbour| !neighbour.is_culprit()));
    }

    #[test]
    fn late_crashes_at_varying_ages_are_bounded_and_fail_no_run() {
        let mut ages_ms = [10, 25, 60].map(|minutes| minutes * MINUTE_MS).into_iter().cycle();
        let losses = simulate_late_crashes(100, || ages_ms.next().unwrap());
        assert_eq!(losses[0].total_count, MAX_LATE_WAIT_LOSSES);
        assert!(losses.iter().all(|run| !run.is_culprit()));
    }
}
