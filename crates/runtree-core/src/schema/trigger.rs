//! The stored state of triggers.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{CATALOG_SHARD, names::id_prefix};
use crate::types::{Id, Millis};

/// Derives the id of the [`TriggerState`] of the trigger `name`. It is also the topic that is
/// notified when the trigger is resumed.
pub fn derive_trigger_id(name: &str) -> Id {
    Id::from_name_parts(&[id_prefix::TRIGGER, name, ""]).with_shard(CATALOG_SHARD)
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TriggerState {
    pub is_paused: bool,
    /// A schedule's watermark: every occurrence up to and including this time has been processed.
    pub processed_until: Millis,
    /// With `max_running`, the trigger's runs that are not known to have ended.
    pub in_flight_run_ids: Vec<Id>,
}

/// The trigger that created a run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TriggerOrigin {
    pub trigger: Arc<str>,
    /// The occurrence of the schedule. `None` for an inbox trigger.
    pub scheduled_at: Option<Millis>,
}
