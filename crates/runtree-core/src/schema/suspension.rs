//! The stored state of a suspended run. The rules are in [`crate::suspension`].

use std::sync::Arc;

use bytes::{BufMut, Bytes};
use serde::{Deserialize, Serialize};

use super::Run;
use crate::types::{Id, Millis};

/// The events that let a waiting run continue. Any one of them suffices.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WakeConditions {
    /// All runs of one group have ended. A call that ends without success also suffices.
    pub run_groups: Vec<Vec<Id>>,
    /// A signal with one of these names has arrived.
    pub signal_names: Vec<Arc<str>>,
    pub deadline: Option<Millis>,
}

impl WakeConditions {
    /// Moves the deadline to `deadline`, if that is earlier.
    pub fn limit_deadline(&mut self, deadline: Option<Millis>) {
        self.deadline = self.deadline.into_iter().chain(deadline).min();
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Suspension {
    pub conditions: WakeConditions,
    /// The worker has given the run up. Until then, it is still registering the conditions.
    pub is_released: bool,
    /// A condition was met before the release.
    pub is_due: bool,
    /// The code may have timers of its own, so a worker with spare capacity restarts it.
    pub is_restartable: bool,
    pub suspended_at: Millis,
}

/// What the attempts that follow a suspension carry over from the one that was suspended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Continuation {
    /// The time from which `timeout` is measured.
    pub timeout_started_at: Millis,
    /// It was woken as the victim of a deadlock, so it must stay in memory until its wait fails.
    pub is_deadlock_victim: bool,
}

impl Run {
    pub fn get_suspension(&self) -> Option<&Suspension> {
        self.metadata.as_ref()?.suspension.as_deref()
    }

    /// Whether the run is `running` without a worker.
    pub fn is_suspended(&self) -> bool {
        self.get_suspension().is_some_and(|suspension| suspension.is_released)
    }
}

/// Encodes a `Waiters` entry.
pub fn encode_waiter_entry(target_id: Id, waiter_id: Id) -> Bytes {
    [&target_id.as_bytes()[..], waiter_id.as_bytes()].concat().into()
}

/// Returns the prefix of the `RestartableRuns` entries of `activity`.
pub fn encode_restartable_prefix(activity: &str) -> Vec<u8> {
    [activity.as_bytes(), &[0]].concat()
}

pub(crate) fn encode_restartable_entry(run: &Run, suspended_at: Millis) -> Bytes {
    let mut entry = encode_restartable_prefix(&run.get_routing_activity());
    entry.put_u64(suspended_at);
    entry.put_slice(run.id.as_bytes());
    entry.into()
}

/// Decodes the time of the suspension and the run's id from a `RestartableRuns` entry.
pub fn decode_restartable_entry(entry: &[u8]) -> Option<(Millis, Id)> {
    let (prefix, id_bytes) = entry.split_last_chunk()?;
    Some((Millis::from_be_bytes(*prefix.last_chunk()?), Id::from_bytes(*id_bytes)))
}

/// Decodes the waiter's id from a `Waiters` entry.
pub fn decode_waiter_entry(entry: &[u8]) -> Option<Id> {
    entry.last_chunk().copied().map(Id::from_bytes)
}
