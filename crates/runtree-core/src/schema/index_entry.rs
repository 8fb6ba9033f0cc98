//! The encodings of index entries that list runs. One entry lists many runs where it can, because
//! Redis has a fixed cost for each entry. Integers are big-endian, so that entries sort by them.

use bytes::{Buf, BufMut, Bytes};

use crate::types::{Id, Millis};

const ID_BYTES: usize = size_of::<Id>();
const TIME_BYTES: usize = size_of::<Millis>();
const ACTIVITY_TAG_BYTES: usize = 6;
/// An id and a `u32`.
const NUMBERED_RUN_BYTES: usize = ID_BYTES + size_of::<u32>();

/// Encodes a `ClaimedAttempts` entry: the run ids and attempt numbers that `worker_id` claimed
/// together. The entry exists until all of those attempts have ended.
pub fn encode_claim_entry(worker_id: Id, attempts: &[(Id, u32)]) -> Bytes {
    append_numbered_runs(worker_id.as_bytes().to_vec(), attempts)
}

/// Decodes the run ids and attempt numbers of a `ClaimedAttempts` entry.
pub fn decode_claim_entry(entry: &[u8]) -> impl Iterator<Item = (Id, u32)> {
    decode_numbered_runs(entry.get(ID_BYTES..).unwrap_or_default())
}

pub(super) fn append_numbered_runs(mut entry: Vec<u8>, runs: &[(Id, u32)]) -> Bytes {
    for (run_id, number) in runs {
        entry.put_slice(run_id.as_bytes());
        entry.put_u32(*number);
    }
    entry.into()
}

pub(super) fn decode_numbered_runs(bytes: &[u8]) -> impl Iterator<Item = (Id, u32)> {
    let (chunks, _) = bytes.as_chunks::<NUMBERED_RUN_BYTES>();
    chunks.iter().filter_map(|chunk| {
        let (id_bytes, mut number_bytes) = chunk.split_first_chunk()?;
        Some((Id::from_bytes(*id_bytes), number_bytes.get_u32()))
    })
}

/// Encodes `timestamp` followed by `ids`: an entry of `Timers`, `DeferredExchanges`, `Failed` or
/// `Cancelled`.
pub fn encode_timed_entry(timestamp: Millis, ids: &[Id]) -> Bytes {
    let mut entry = Vec::with_capacity(TIME_BYTES + ID_BYTES * ids.len());
    entry.put_u64(timestamp);
    for id in ids {
        entry.put_slice(id.as_bytes());
    }
    entry.into()
}

/// Decodes the timestamp with which `entry` begins.
pub fn decode_entry_time(entry: &[u8]) -> Millis {
    entry.first_chunk().map_or(0, |time_bytes| Millis::from_be_bytes(*time_bytes))
}

/// Decodes the ids that follow the timestamp of `entry`.
pub fn decode_entry_run_ids(entry: &[u8]) -> impl DoubleEndedIterator<Item = Id> {
    Id::decode_all(entry.get(TIME_BYTES..).unwrap_or_default())
}

/// Computes the short hash that represents `activity` in index entries.
pub fn compute_activity_tag(activity: &str) -> [u8; ACTIVITY_TAG_BYTES] {
    let hash = Id::from_name_parts(&[activity]);
    *hash.as_bytes().last_chunk().expect("an id is longer than an activity tag")
}

/// Encodes a `Created` entry: a timed entry of runs of `activity`, followed by its tag.
pub fn encode_created_entry(created_at: Millis, run_ids: &[Id], activity: &str) -> Bytes {
    [&encode_timed_entry(created_at, run_ids)[..], &compute_activity_tag(activity)].concat().into()
}

/// Converts a `Created` entry to a `CreatedByActivity` entry, by moving its tag to the front.
pub fn to_activity_entry(created_entry: &[u8]) -> Bytes {
    let tag_offset = created_entry.len().saturating_sub(ACTIVITY_TAG_BYTES);
    let (timed_entry, tag) = created_entry.split_at(tag_offset);
    [tag, timed_entry].concat().into()
}
