//! The stored form of a run's unconsumed signals. The rules are in [`crate::signal`].

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Payload, Run, names::id_prefix};
use crate::types::{Id, Millis};

/// The signals of a run and of the retries that reuse its results.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mailbox {
    pub owner_id: Id,
    /// The unconsumed signals, oldest first.
    pub signals: Vec<Signal>,
    pub next_sequence_number: u32,
    /// A bit for each page of idempotency keys that exists.
    pub key_pages: u64,
    /// When the mailbox is deleted, unless its owner exists by then.
    pub expires_at: Option<Millis>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signal {
    pub name: Arc<str>,
    /// Also the page number of an external value.
    pub sequence_number: u32,
    pub value: Payload,
    pub sent_at: Millis,
    /// A wait has reported that it cannot decode the value.
    pub is_rejected: bool,
}

/// Derives the id of the mailbox that `owner_id` owns. It differs from the run's id, so that their
/// timers cannot be confused.
pub fn derive_mailbox_id(owner_id: Id) -> Id {
    Id::from_name_parts(&[id_prefix::MAILBOX, &owner_id.to_string(), ""])
        .with_shard(owner_id.shard())
}

impl Run {
    pub fn get_mailbox_id(&self) -> Id {
        derive_mailbox_id(self.get_origin_id())
    }
}
