//! Broker messages and pub/sub notifications.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::encoding::{decode_value, encode_value};
use crate::types::Problem;

/// A broker message: pending runs of one queue.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunBatchMessage {
    /// The runs' encoded outbox entries. A message in a deferred exchange has one run and no entry,
    /// because that run was not pending when it was published.
    pub outbox_entries: Vec<Bytes>,
    /// The runs' encoded records, so that a claim needs no read.
    pub records: Vec<Bytes>,
    /// The message must not be merged with others: it is for a deferred exchange, or was split to
    /// spread its runs over workers.
    #[serde(skip)]
    pub is_merge_disabled: bool,
}

impl RunBatchMessage {
    /// The maximum number of runs in one message, and of ids in one index entry.
    pub const MAX_RUN_COUNT: usize = 256;

    /// Returns an upper bound on the encoded size.
    pub fn estimate_size_bytes(&self) -> usize {
        // Upper bounds on the MessagePack headers.
        const ELEMENT_OVERHEAD_BYTES: usize = 8;
        const MESSAGE_OVERHEAD_BYTES: usize = 16;
        let elements = self.outbox_entries.iter().chain(&self.records);
        let element_bytes: usize =
            elements.map(|element| element.len() + ELEMENT_OVERHEAD_BYTES).sum();
        element_bytes + MESSAGE_OVERHEAD_BYTES
    }

    pub fn encode(&self) -> Bytes {
        encode_value(Vec::with_capacity(self.estimate_size_bytes()), self)
    }

    pub fn decode(body: &[u8]) -> Result<Self, Problem> {
        decode_value(body)
    }
}

/// What a commit publishes to every subscribed process.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CommitNotification {
    /// The concatenated ids of the runs that ended, or whose attempts must stop.
    pub run_ids: Bytes,
    /// Whether an attempt of one of `run_ids` must stop.
    pub has_stop_request: bool,
    /// The records of `run_ids`, if there are few, so that a wait in a lightly loaded system needs
    /// no read.
    pub records: Vec<Bytes>,
    /// The concatenated ids of the inboxes that received an item and the triggers that were
    /// resumed.
    pub topic_ids: Bytes,
    /// The record of the only run that the commit dispatched, so that an idle worker can claim it
    /// before its message arrives.
    pub single_pending_run: Option<Bytes>,
}

impl CommitNotification {
    pub fn encode(&self) -> Bytes {
        encode_value(Vec::new(), self)
    }

    pub fn decode(body: &[u8]) -> Result<Self, Problem> {
        decode_value(body)
    }
}
