//! Commands for records whose new contents are computed outside the transaction.
//!
//! The catalog, a limiter's state and a worker's lease depend on reads that span shards. Their
//! rules are pure functions of what the caller has read, and produce a [`ReplaceRecords`].

use bytes::Bytes;
use serde::Serialize;

use super::{Command, RUN_OVERHEAD_BYTES};
use crate::{
    schema::Record,
    schema::{ABSENT_VERSION, RecordKey, Version, encode_record},
    transaction::Transaction,
    types::{Id, Problem},
};

/// A compare-and-swap of whole records in one shard.
#[derive(Clone, Debug, Default)]
pub struct ReplaceRecords {
    expected_versions: Vec<(RecordKey, Version)>,
    /// Each record without its version, or None to delete it.
    writes: Vec<(RecordKey, Option<Bytes>)>,
    topic_ids: Vec<Id>,
}

/// The reply to [`ReplaceRecords`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplaceResult {
    Applied,
    /// A record no longer has its expected version, and nothing was written.
    Conflict,
}

impl ReplaceRecords {
    /// Applies the command only if the record of `key` still has `version`.
    pub fn expect_version(&mut self, key: RecordKey, version: Version) -> &mut Self {
        self.expected_versions.push((key, version));
        self
    }

    pub fn put_record(&mut self, key: RecordKey, value: &impl Serialize) -> &mut Self {
        let body = encode_record(ABSENT_VERSION, value).slice(size_of::<Version>()..);
        self.writes.push((key, Some(body)));
        self
    }

    pub fn delete_record(&mut self, key: RecordKey) -> &mut Self {
        self.writes.push((key, None));
        self
    }

    pub fn notify_topic(&mut self, topic_id: Id) -> &mut Self {
        self.topic_ids.push(topic_id);
        self
    }

    pub fn count_writes(&self) -> usize {
        self.writes.len()
    }
}

impl Command for ReplaceRecords {
    type Output = ReplaceResult;

    fn apply(&self, tx: &mut Transaction) -> Result<ReplaceResult, Problem> {
        // Every record is checked, so that one conflict refreshes all that are stale in the cache.
        let mut is_current = true;
        for (key, version) in &self.expected_versions {
            is_current &= tx.has_version(*key, *version);
        }
        if !is_current {
            return Ok(ReplaceResult::Conflict);
        }
        for (key, body) in &self.writes {
            match body {
                Some(body) => tx.write_record(*key, Record::Encoded(body.clone())),
                None => tx.delete_record(*key),
            }
        }
        for topic_id in &self.topic_ids {
            tx.notify_topic(*topic_id);
        }
        Ok(ReplaceResult::Applied)
    }

    fn estimate_size_bytes(&self) -> usize {
        let bodies = self.writes.iter().filter_map(|(_, body)| body.as_ref());
        RUN_OVERHEAD_BYTES + bodies.map(Bytes::len).sum::<usize>()
    }
}

/// Creates the named counters at zero, unless they exist.
pub struct InitializeCounters(pub Vec<Bytes>);

impl Command for InitializeCounters {
    type Output = ();

    fn apply(&self, tx: &mut Transaction) -> Result<(), Problem> {
        for name in &self.0 {
            tx.initialize_counter(name.clone());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{schema::RecordKind, transaction::RecordCache};

    #[test]
    fn stale_cache_entries_are_all_checked_by_one_commit_and_then_evicted() {
        let keys =
            ["a", "b", "c"].map(|name| RecordKind::Activity.to_key(Id::from_name_parts(&[name])));
        let mut cache = RecordCache::default();
        let mut command = ReplaceRecords::default();
        for key in keys {
            cache.insert_record(key, Some(&encode_record(1, &()))).unwrap();
            command.expect_version(key, 2).put_record(key, &"new");
        }
        let prepare_commit = |cache: &RecordCache| {
            let mut tx = Transaction::new(cache, 0, 0);
            (command.apply(&mut tx).unwrap(), tx.prepare_commit(3).unwrap())
        };

        let (result, prepared) = prepare_commit(&cache);
        assert_eq!(result, ReplaceResult::Conflict);
        assert_eq!(prepared.commit.checks.len(), keys.len());
        assert!(prepared.commit.puts.is_empty());

        // The state store answers the failed checks with the current records.
        for key in keys {
            cache.insert_record(key, Some(&encode_record(2, &()))).unwrap();
        }
        let (result, prepared) = prepare_commit(&cache);
        assert_eq!(result, ReplaceResult::Applied);
        assert_eq!(prepared.commit.puts[0].1, encode_record(3, &"new"));
        cache.apply_commit(&prepared);
        assert_eq!(cache.record_count(), 0);
    }
}
