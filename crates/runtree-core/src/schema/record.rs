//! Decoded records.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;

use super::{
    ChildRef, Item, ItemSet, JournalPage, LogLine, Mailbox, RecordKind, Run, TriggerState, Version,
    check_record_format, decode_record, encode_record,
};
use crate::types::{Id, Json, Problem};

/// The named values that a run may share with its children.
pub type Params = BTreeMap<String, Json>;

/// A record that a command reads or writes.
#[derive(Clone, Debug)]
pub(crate) enum Record {
    Run(Arc<Run>),
    Children(Arc<Vec<ChildRef>>),
    /// An input, an output, a signal's value or a page of flow items.
    Payload(Json),
    Log(Vec<LogLine>),
    /// The digest of the input with which the key was first used.
    IdempotencyKey(Id),
    Params(Arc<Params>),
    ItemSet(ItemSet),
    InboxItem(Arc<Item>),
    TriggerState(Arc<TriggerState>),
    Journal(Box<JournalPage>),
    Mailbox(Arc<Mailbox>),
    SignalKeys(Arc<Vec<Id>>),
    /// Has the worker's id, so that the reaper can find a permission whose worker has no record.
    ClaimPermission(Id),
    /// A record of which only the existence and the version matter.
    Marker,
    /// A record that the caller has encoded, without its version.
    Encoded(Bytes),
    /// A run record that cannot be decoded. Commands skip it, so that it blocks no other run.
    Corrupt(Problem),
}

impl Record {
    pub fn encode(&self, version: Version) -> Bytes {
        match self {
            Self::Run(run) => encode_record(version, run),
            Self::Children(page) => encode_record(version, page),
            Self::Payload(json) => encode_record(version, json),
            Self::Log(lines) => encode_record(version, lines),
            Self::IdempotencyKey(id) | Self::ClaimPermission(id) => encode_record(version, id),
            Self::Params(params) => encode_record(version, params),
            Self::ItemSet(item_set) => encode_record(version, item_set),
            Self::InboxItem(item) => encode_record(version, item),
            Self::TriggerState(state) => encode_record(version, state),
            Self::Journal(page) => encode_record(version, page),
            Self::Mailbox(mailbox) => encode_record(version, mailbox),
            Self::SignalKeys(digests) => encode_record(version, digests),
            Self::Encoded(body) => [&version.to_be_bytes()[..], body].concat().into(),
            Self::Marker | Self::Corrupt(_) => encode_record(version, &()),
        }
    }

    pub fn decode(kind: RecordKind, bytes: &[u8]) -> Result<Self, Problem> {
        Ok(match kind {
            RecordKind::Run => {
                // A newer format is not corruption, so it is an error.
                check_record_format(bytes)?;
                decode_record(bytes).map_or_else(Self::Corrupt, Self::Run)
            }
            RecordKind::Children => Self::Children(decode_record(bytes)?),
            RecordKind::IdempotencyKey => Self::IdempotencyKey(decode_record(bytes)?),
            RecordKind::Params => Self::Params(decode_record(bytes)?),
            RecordKind::ItemSet => Self::ItemSet(decode_record(bytes)?),
            RecordKind::InboxItem => Self::InboxItem(decode_record(bytes)?),
            RecordKind::TriggerState => Self::TriggerState(decode_record(bytes)?),
            RecordKind::Mailbox => Self::Mailbox(decode_record(bytes)?),
            RecordKind::SignalValue => Self::Payload(decode_record(bytes)?),
            RecordKind::SignalKeys => Self::SignalKeys(decode_record(bytes)?),
            // No command reads the body of the other kinds.
            _ => Self::Marker,
        })
    }

    pub fn as_run(&self) -> Option<&Arc<Run>> {
        match self {
            Self::Run(run) => Some(run),
            _ => None,
        }
    }
}
