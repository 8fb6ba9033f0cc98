//! Queues, and the entries of the transactional outbox.

use std::{fmt, sync::Arc};

use bytes::{BufMut, Bytes};

use super::{
    Run,
    index_entry::{append_numbered_runs, decode_numbered_runs},
    names::queue_class,
};
use crate::types::{Id, Millis, Shard};

/// Which of an activity's queues a pending run is in. The discriminants are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum QueueClass {
    /// Children, high-priority roots and recovered runs. They get the larger share of the slots.
    Children = 0,
    Roots = 1,
    /// Runs that may have crashed their worker. They have no queue in the broker: workers read them
    /// from the outbox.
    Quarantine = 2,
}

impl QueueClass {
    const ALL: [Self; 3] = [Self::Children, Self::Roots, Self::Quarantine];

    fn as_str(self) -> &'static str {
        match self {
            Self::Children => queue_class::CHILDREN,
            Self::Roots => queue_class::ROOTS,
            Self::Quarantine => queue_class::QUARANTINE,
        }
    }
}

/// Identifies a queue of pending runs.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Queue {
    pub class: QueueClass,
    pub activity: Arc<str>,
}

impl Queue {
    pub fn for_run(run: &Run) -> Self {
        let class = if run.is_quarantined {
            QueueClass::Quarantine
        } else if run.root_id.is_none()
            && !run.is_high_priority
            && run.worker_loss_count == 0
            && run.metadata().continuation.is_none()
        {
            QueueClass::Roots
        } else {
            // This includes a root that lost its worker or was suspended, which must not wait for the
            // backlog again.
            QueueClass::Children
        };
        Self { class, activity: run.get_routing_activity() }
    }

    /// Returns the prefix of this queue's outbox entries. It ends with a zero byte, which no
    /// activity name contains.
    pub fn to_outbox_prefix(&self) -> Vec<u8> {
        [&[self.class as u8], self.activity.as_bytes(), &[0]].concat()
    }
}

impl fmt::Display for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.class.as_str(), self.activity)
    }
}

/// Pending runs of one shard that are published in one message. The entry exists from the commit
/// that makes them pending until a worker has processed the message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OutboxEntry {
    pub queue: Queue,
    pub dispatched_at: Millis,
    /// The id and the dispatch number of each run.
    pub runs: Vec<(Id, u32)>,
}

impl OutboxEntry {
    /// Creates the entry of a pending `run` that has a message of its own.
    pub fn for_single_run(run: &Run) -> Self {
        Self {
            queue: Queue::for_run(run),
            dispatched_at: run.due_at,
            runs: vec![(run.id, run.dispatch_number)],
        }
    }

    pub fn shard(&self) -> Shard {
        self.runs.first().map_or(0, |(run_id, _)| run_id.shard())
    }

    pub fn encode(&self) -> Bytes {
        let mut entry = self.queue.to_outbox_prefix();
        entry.put_u64(self.dispatched_at);
        append_numbered_runs(entry, &self.runs)
    }

    pub fn decode(entry: &[u8]) -> Option<Self> {
        let (class_byte, remainder) = entry.split_first()?;
        let class = *QueueClass::ALL.get(usize::from(*class_byte))?;
        let name_length = remainder.iter().position(|byte| *byte == 0)?;
        let activity = str::from_utf8(&remainder[..name_length]).ok()?;
        let (time_bytes, run_bytes) = remainder[name_length + 1..].split_first_chunk()?;
        Some(Self {
            queue: Queue { class, activity: activity.into() },
            dispatched_at: Millis::from_be_bytes(*time_bytes),
            runs: decode_numbered_runs(run_bytes).collect(),
        })
    }
}
