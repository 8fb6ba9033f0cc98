//! Everything that is stored or sent: records, index entries, messages and counters.
//!
//! Values are encoded as MessagePack, which determines what may change:
//!
//! - Struct fields are stored by position. They may be renamed. Add new ones last, with
//!   `#[serde(default)]`.
//! - Variants of an enum that derives `Serialize` are stored by name. Each such variant here has a
//!   `#[serde(rename)]` with its stored name, which must not change.
//! - Variants of a `string_enum!` are stored by index. Add new ones last.
//!
//! Every other stored string is in [`names`].

mod commit;
mod counter;
mod digest;
mod encoding;
mod fingerprint;
mod flow;
mod idle_intervals;
mod inbox;
mod index;
mod index_entry;
mod journal;
mod key;
mod limiter;
mod lineage;
mod mailbox;
mod message;
mod metadata;
pub mod names;
mod namespace;
mod outbox;
mod record;
mod retained_bytes;
mod run;
mod run_kind;
mod run_parts;
mod suspension;
mod trigger;

pub use commit::{Commit, CommitResult, MemoryUsage};
pub(crate) use counter::get_duration_ms;
pub use counter::{Counter, DURATION_BUCKET_BOUNDS_MS};
pub use digest::IdempotencyKey;
pub use encoding::{
    FORMAT_VERSION, check_format_version, check_record_format, decode_record,
    decode_versioned_record, encode_record, get_record_format,
};
pub use fingerprint::ChildFingerprint;
pub(crate) use flow::Hook;
pub use flow::{FlowRole, FlowRun, ItemSet};
pub use idle_intervals::{IdleInterval, IdleIntervals, VictimPriority, WaitSet};
pub use inbox::{CATALOG_SHARD, InboxPartition, Item, get_routing_version_key};
pub use index::{Index, IndexScan, get_prefix_upper_bound};
pub use index_entry::{
    compute_activity_tag, decode_claim_entry, decode_entry_run_ids, decode_entry_time,
    encode_claim_entry, encode_created_entry, encode_timed_entry, to_activity_entry,
};
pub use journal::{JournalEntry, JournalPage, JournalState, OperationKind, OperationResult};
pub use key::{ABSENT_VERSION, RecordKey, RecordKind, Version, get_record_version};
pub use limiter::{
    AdmissionStage, AdmissionState, LimiterId, LimiterPermit, LimiterState, PermitDelegation,
    WaitQueueEntry,
};
pub use lineage::{ChildOrigin, EarlierRun, MismatchDecision, MismatchState};
pub use mailbox::{Mailbox, Signal, derive_mailbox_id};
pub use message::{CommitNotification, RunBatchMessage};
pub use metadata::{RecoveryState, RunMetadata, WaitLosses};
pub use namespace::{ExchangeLimit, NamespaceSettings};
pub use outbox::{OutboxEntry, Queue, QueueClass};
pub use record::Params;
pub(crate) use record::Record;
pub use retained_bytes::{RETAINED_BYTES_COUNTER, estimate_retained_bytes};
pub use run::Run;
pub use run_kind::RunKind;
pub use run_parts::{
    AttemptOwner, ChildList, ChildRef, DeferredExchangeState, FinalizationCursor,
    FinalizationPhase, LogLine, ParentRef, Payload, PendingReplies, ReplyTo,
};
pub(crate) use suspension::encode_restartable_entry;
pub use suspension::{
    Continuation, Suspension, WakeConditions, decode_restartable_entry, decode_waiter_entry,
    encode_restartable_prefix, encode_waiter_entry,
};
pub use trigger::{TriggerOrigin, TriggerState, derive_trigger_id};
