//! Deferred exchanges. The broker has a copy of a run's queued children in an exchange of that run,
//! until the run ends and they are moved to their queues.
//!
//! A coordinator works on an exchange only under a lease, so that none declares an exchange after
//! another has deleted it.

mod eviction;
mod lease;
mod schedule;

pub use eviction::{BeginEviction, FinishEviction};
pub use lease::{AcquireExchangeLease, ExchangeTask, ReleaseExchangeLease};
pub(crate) use schedule::{schedule_drain, schedule_publish};
