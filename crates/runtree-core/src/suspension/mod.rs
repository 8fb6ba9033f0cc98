//! Suspension: a waiting run gives up its worker, and gets a new attempt when a wait can return.
//!
//! A worker suspends a run in three steps, during which it still owns the attempt, so a crash
//! recovers the run as usual:
//!
//! 1. [`PrepareSuspension`] stores the wake conditions. From here on, a condition that is met is
//!    noted in the run's record.
//! 2. [`AddWaiter`] registers the run with each run that it waits for, in that run's shard.
//! 3. The attempt's outcome releases the run, or makes it pending if a condition has been met.
//!
//! When a run with waiters ends, it sets a timer. A coordinator then applies [`NotifyWaiter`] to each
//! waiter, and only afterwards [`RemoveWaiters`], so no crash can lose a wake-up.

mod state;
mod waiters;

pub use state::{PrepareSuspension, RestartRun, WakeDeadlockVictim};
pub(crate) use state::{clear_suspension, release_run, schedule_deadlock_check, wake_run};
pub(crate) use waiters::schedule_waiter_notification;
pub use waiters::{AddWaiter, EndNotice, NOTIFY_WAITERS_DUE_AT, NotifyWaiter, RemoveWaiters};
