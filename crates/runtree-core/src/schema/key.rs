//! The keys and versions of records. The state store treats a record's body as opaque.

use super::names::record;
use crate::types::Id;

/// The first eight bytes of a record: a random number that identifies the commit that wrote it.
pub type Version = u64;
/// The version of a record that does not exist.
pub const ABSENT_VERSION: Version = 0;

/// Returns the version of an encoded `record`, or [`ABSENT_VERSION`] for `None`.
pub fn get_record_version(record: Option<&[u8]>) -> Version {
    match record.and_then(<[u8]>::first_chunk) {
        Some(version_bytes) => Version::from_be_bytes(*version_bytes),
        None => ABSENT_VERSION,
    }
}

/// The kinds of record. The discriminants are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum RecordKind {
    Run = 1,
    /// An input that is too large for its run's record.
    Input = 2,
    /// An output that is too large for its run's record.
    Output = 3,
    /// A full page of a run's children.
    Children = 4,
    /// A page of a run's log.
    Log = 5,
    /// The input digest for the idempotency key of a deleted run or of an inbox item.
    IdempotencyKey = 6,
    /// Marks a run that has a deferred exchange.
    DeferredExchange = 7,
    Worker = 8,
    /// A worker's permission to claim runs in one shard.
    ClaimPermission = 9,
    Activity = 10,
    /// The format version of the namespace.
    Format = 11,
    /// See [`Params`](super::Params).
    Params = 12,
    /// See [`LimiterState`](super::LimiterState).
    LimiterState = 13,
    /// See [`ItemSet`](super::ItemSet).
    ItemSet = 14,
    /// A page of an item set, as a JSON array.
    ItemPage = 15,
    Inbox = 16,
    Trigger = 17,
    /// See [`get_routing_version_key`](super::get_routing_version_key).
    RoutingVersion = 18,
    /// See [`Item`](super::Item).
    InboxItem = 19,
    /// See [`TriggerState`](super::TriggerState).
    TriggerState = 20,
    /// Has the version of a process's latest push to an inbox.
    PushCommitMarker = 21,
    /// See [`NamespaceSettings`](super::NamespaceSettings).
    Settings = 22,
    /// See [`ExchangeLimit`](super::ExchangeLimit).
    ExchangeLimit = 23,
    /// See [`JournalPage`](super::JournalPage).
    Journal = 24,
    /// See [`Mailbox`](super::Mailbox).
    Mailbox = 25,
    /// A signal's value that is too large for its mailbox's record.
    SignalValue = 26,
    /// A page of the digests of a mailbox's idempotency keys.
    SignalKeys = 27,
}

impl RecordKind {
    /// Returns the stored name, which is the suffix of a Redis key.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Run => record::RUN,
            Self::Input => record::INPUT,
            Self::Output => record::OUTPUT,
            Self::Children => record::CHILDREN,
            Self::Log => record::LOG,
            Self::IdempotencyKey => record::IDEMPOTENCY_KEY,
            Self::DeferredExchange => record::DEFERRED_EXCHANGE,
            Self::Worker => record::WORKER,
            Self::ClaimPermission => record::CLAIM_PERMISSION,
            Self::Activity => record::ACTIVITY,
            Self::Format => record::FORMAT,
            Self::Params => record::PARAMS,
            Self::LimiterState => record::LIMITER_STATE,
            Self::ItemSet => record::ITEM_SET,
            Self::ItemPage => record::ITEM_PAGE,
            Self::Inbox => record::INBOX,
            Self::Trigger => record::TRIGGER,
            Self::RoutingVersion => record::ROUTING_VERSION,
            Self::InboxItem => record::INBOX_ITEM,
            Self::TriggerState => record::TRIGGER_STATE,
            Self::PushCommitMarker => record::PUSH_COMMIT_MARKER,
            Self::Settings => record::SETTINGS,
            Self::ExchangeLimit => record::EXCHANGE_LIMIT,
            Self::Journal => record::JOURNAL,
            Self::Mailbox => record::MAILBOX,
            Self::SignalValue => record::SIGNAL_VALUE,
            Self::SignalKeys => record::SIGNAL_KEYS,
        }
    }

    /// Returns the key of the unpaged record of this kind with `id`.
    pub fn to_key(self, id: Id) -> RecordKey {
        self.to_page_key(id, 0)
    }

    pub fn to_page_key(self, id: Id, page: u32) -> RecordKey {
        RecordKey { kind: self, id, page }
    }
}

/// Identifies a record. The record is in the shard of `id`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RecordKey {
    pub kind: RecordKind,
    pub id: Id,
    /// Zero for a record that has no pages.
    pub page: u32,
}

impl RecordKey {
    /// Calls `callback` with the bytes that identify the record among those of its kind: the id,
    /// followed by the page number unless that is zero. The callback avoids an allocation.
    pub fn with_field_bytes<T>(&self, callback: impl FnOnce(&[u8]) -> T) -> T {
        let mut field = [0; 20];
        field[..16].copy_from_slice(self.id.as_bytes());
        field[16..].copy_from_slice(&self.page.to_be_bytes());
        let length = if self.page == 0 { 16 } else { 20 };
        callback(&field[..length])
    }
}
