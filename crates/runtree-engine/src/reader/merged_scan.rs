//! A k-way merge of the run indexes of all shards, ordered by creation time.

use std::{collections::VecDeque, ops::RangeInclusive};

use bytes::Bytes;
use runtree_core::{
    Id, Millis, SHARD_COUNT, Shard,
    schema::{Index, IndexScan, decode_entry_run_ids, decode_entry_time, encode_timed_entry},
};

use super::Reader;
use crate::{Result, retry::retry_with_timeout};

/// Page sizes start small and grow, since callers often need only the first entries.
const PAGE_SIZES: RangeInclusive<usize> = 16..=256;
const PAGE_GROWTH_FACTOR: usize = 4;

/// A cursor over the entries of one shard that have one prefix.
struct ShardCursor {
    scan: IndexScan,
    prefix_length: usize,
    /// The entries that were read ahead, without the prefix.
    buffered_entries: VecDeque<Bytes>,
}

pub struct MergedIndexScan {
    /// The cursors that may have more entries.
    cursors: Vec<ShardCursor>,
    newest_first: bool,
}

impl MergedIndexScan {
    pub fn for_all_runs() -> Self {
        Self::new(Index::Created, &[Vec::new()], 0..=Millis::MAX - 1, false)
    }

    /// Scans the entries of `index` that have one of `prefixes`, for runs created within
    /// `time_range`.
    pub fn new(
        index: Index,
        prefixes: &[Vec<u8>],
        time_range: RangeInclusive<Millis>,
        newest_first: bool,
    ) -> Self {
        let mut cursors = Vec::new();
        for shard in 0..SHARD_COUNT {
            for prefix in prefixes {
                let build_bound =
                    |time| [prefix, &encode_timed_entry(time, &[])[..]].concat().into();
                let scan = IndexScan {
                    shard,
                    index,
                    after: build_bound(*time_range.start()),
                    before: build_bound(time_range.end() + 1),
                    limit: *PAGE_SIZES.start(),
                    is_descending: newest_first,
                };
                cursors.push(ShardCursor {
                    scan,
                    prefix_length: prefix.len(),
                    buffered_entries: VecDeque::new(),
                });
            }
        }
        Self { cursors, newest_first }
    }

    pub async fn read_next_entry(&mut self, reader: &Reader) -> Result<Option<(Shard, Bytes)>> {
        self.read_next_entry_if(reader, |_| true).await
    }

    /// Appends to `ids` the runs with the next creation time, and returns that time. They are
    /// sorted by descending id, so that any run identifies a position in the order.
    pub async fn read_next_time_group(
        &mut self,
        reader: &Reader,
        ids: &mut Vec<Id>,
    ) -> Result<Option<Millis>> {
        let start_index = ids.len();
        let mut group_time_ms = None;
        while let Some((_, entry)) = self
            .read_next_entry_if(reader, |time| {
                group_time_ms.is_none_or(|group_time_ms| group_time_ms == time)
            })
            .await?
        {
            group_time_ms = Some(decode_entry_time(&entry));
            ids.extend(decode_entry_run_ids(&entry));
        }
        ids[start_index..].sort_unstable_by(|left, right| right.cmp(left));
        Ok(group_time_ms)
    }

    async fn read_next_entry_if(
        &mut self,
        reader: &Reader,
        accepts_time: impl Fn(Millis) -> bool,
    ) -> Result<Option<(Shard, Bytes)>> {
        let mut empty_cursors: Vec<_> =
            self.cursors.iter_mut().filter(|cursor| cursor.buffered_entries.is_empty()).collect();
        if !empty_cursors.is_empty() {
            let scans: Vec<_> = empty_cursors.iter().map(|cursor| cursor.scan.clone()).collect();
            let pages = retry_with_timeout(|| reader.store.scan_indexes(&scans)).await?;
            for (cursor, page) in empty_cursors.iter_mut().zip(pages) {
                if let Some(last_entry) = page.last() {
                    cursor.scan.advance_cursor(last_entry.clone());
                }
                cursor.scan.limit = (cursor.scan.limit * PAGE_GROWTH_FACTOR).min(*PAGE_SIZES.end());
                cursor.buffered_entries =
                    page.into_iter().map(|entry| entry.slice(cursor.prefix_length..)).collect();
            }
            self.cursors.retain(|cursor| !cursor.buffered_entries.is_empty());
        }
        let next_cursor = self.cursors.iter_mut().min_by(|left, right| {
            let order = left.buffered_entries.front().cmp(&right.buffered_entries.front());
            if self.newest_first { order.reverse() } else { order }
        });
        let Some(cursor) = next_cursor else { return Ok(None) };
        let next_entry =
            cursor.buffered_entries.pop_front_if(|entry| accepts_time(decode_entry_time(entry)));
        Ok(next_entry.map(|entry| (cursor.scan.shard, entry)))
    }
}
