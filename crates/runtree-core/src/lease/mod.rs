//! A worker's lease: its record, its expiry, and the commands that grant and end it.

mod commands;
mod record;

pub use commands::{ReclaimAttempts, SetClaimPermission};
pub use record::{Lease, RENEWALS_PER_LEASE, WorkerState};
