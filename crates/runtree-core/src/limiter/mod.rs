//! Concurrency limits and rate limits across all workers.
//!
//! A concurrency limit has one limiter for each key, and a rate limit has one for its activity. A
//! run waits in the limiter's wait queue, in the run's own shard, and the [`LimiterState`] lists
//! the permits that have been granted. The two are in different shards, so a permit is recorded in
//! the state before its run is admitted, and is removed only once the run's record shows it
//! released.

mod admission;
mod concurrency;
mod delegation;
mod evaluation;
mod rate;
mod wait_queue;

pub use admission::{AdmitRuns, ScheduleLimiterCheck};
pub use delegation::{OfferPermit, ReclaimPermit};
pub(crate) use delegation::{add_delegators_for_wait, get_child_delegators, open_offer};
pub use evaluation::{AdmissionPlan, LimiterEvaluation};
pub(crate) use wait_queue::{enqueue_run, leave_limiters, schedule_permit_check, set_ready_time};

pub use crate::schema::{LimiterId, LimiterPermit, LimiterState, WaitQueueEntry};
