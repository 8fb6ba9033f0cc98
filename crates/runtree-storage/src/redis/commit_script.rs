//! Encodes a commit as a call of `commit.lua`.

use std::sync::LazyLock;

use redis::{Cmd, Script};
use runtree_core::schema::Commit;

use crate::schema::redis::{COUNTERS_SUFFIX, Keyspace};

const SOURCE: &str = include_str!("commit.lua");
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

/// The most items in one variadic Redis command. Lua's `unpack` fails near 8,000 values.
const MAX_GROUP_SIZE: usize = 1_000;
/// For preallocation: the arguments other than checks and puts in a typical commit.
const ESTIMATED_EXTRA_ARGUMENTS: usize = 64;
/// For preallocation: the size of an argument other than a record.
const ESTIMATED_ARGUMENT_BYTES: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct ScriptOptions {
    /// Sends the source with `EVAL`, and not the digest with `EVALSHA`.
    pub send_source: bool,
    /// Makes the script write even if a check fails, so that a following `WAIT` covers every write
    /// that the script has read.
    pub force_replication: bool,
}

pub(super) fn build_call(keyspace: &Keyspace, commit: &Commit, options: ScriptOptions) -> Cmd {
    let key_suffixes = list_key_suffixes(commit, options);
    let mut call = allocate_call(commit);
    if options.send_source {
        call.arg("EVAL").arg(SOURCE);
    } else {
        call.arg("EVALSHA").arg(SCRIPT.get_hash());
    }
    call.arg(key_suffixes.len());
    for suffix in &key_suffixes {
        call.arg(keyspace.build_key(commit.shard, suffix));
    }
    call.arg(keyspace.notification_channel())
        .arg(commit.notification.as_deref().unwrap_or_default());

    let start_group = |call: &mut Cmd, command: &str, suffix: &str, argument_count: usize| {
        // One-based, as in Lua.
        let key_index = key_suffixes.partition_point(|candidate| *candidate <= suffix);
        call.arg(command).arg(key_index).arg(argument_count);
    };
    if options.force_replication {
        start_group(&mut call, "TOUCH", COUNTERS_SUFFIX, 0);
    }
    for (suffix, checks) in group_by_suffix(&commit.checks, |(key, _)| key.kind.as_str()) {
        for same_version_checks in checks.chunk_by(|(_, left), (_, right)| left == right) {
            let (_, expected_version) = same_version_checks[0];
            start_group(&mut call, "CHECK", suffix, same_version_checks.len() + 1);
            call.arg(&expected_version.to_be_bytes()[..]);
            for (key, _) in same_version_checks {
                key.with_field_bytes(|field| call.arg(field));
            }
        }
    }
    for (suffix, puts) in group_by_suffix(&commit.puts, |(key, _)| key.kind.as_str()) {
        start_group(&mut call, "HSET", suffix, puts.len() * 2);
        for (key, record) in puts {
            key.with_field_bytes(|field| call.arg(field).arg(&record[..]));
        }
    }
    for (suffix, deletes) in group_by_suffix(&commit.deletes, |key| key.kind.as_str()) {
        start_group(&mut call, "HDEL", suffix, deletes.len());
        for key in deletes {
            key.with_field_bytes(|field| call.arg(field));
        }
    }
    for (suffix, additions) in group_by_suffix(&commit.added_entries, |(index, _)| index.as_str()) {
        start_group(&mut call, "ZADD", suffix, additions.len() * 2);
        for (_, entry) in additions {
            // With equal scores, a sorted set is in lexicographic order.
            call.arg("0").arg(&entry[..]);
        }
    }
    for (suffix, removals) in group_by_suffix(&commit.removed_entries, |(index, _)| index.as_str())
    {
        start_group(&mut call, "ZREM", suffix, removals.len());
        for (_, entry) in removals {
            call.arg(&entry[..]);
        }
    }
    for (counter_name, increment) in &commit.counter_deltas {
        start_group(&mut call, "HINCRBY", COUNTERS_SUFFIX, 2);
        call.arg(&counter_name[..]).arg(increment);
    }
    call
}

/// Returns the suffix of each Redis key that the call uses, sorted and without duplicates.
fn list_key_suffixes(commit: &Commit, options: ScriptOptions) -> Vec<&'static str> {
    let uses_counters = options.force_replication || !commit.counter_deltas.is_empty();
    let mut suffixes: Vec<_> = (commit.checks.iter().map(|(key, _)| key.kind.as_str()))
        .chain(commit.puts.iter().map(|(key, _)| key.kind.as_str()))
        .chain(commit.deletes.iter().map(|key| key.kind.as_str()))
        .chain(
            commit
                .added_entries
                .iter()
                .chain(&commit.removed_entries)
                .map(|(index, _)| index.as_str()),
        )
        .chain(uses_counters.then_some(COUNTERS_SUFFIX))
        .collect();
    // Most duplicates are adjacent, so removing those first shortens the sort.
    suffixes.dedup();
    suffixes.sort_unstable();
    suffixes.dedup();
    suffixes
}

fn allocate_call(commit: &Commit) -> Cmd {
    let record_bytes: usize = commit.puts.iter().map(|(_, record)| record.len()).sum();
    let argument_count = commit.checks.len() + 2 * commit.puts.len() + ESTIMATED_EXTRA_ARGUMENTS;
    Cmd::with_capacity(argument_count, record_bytes + ESTIMATED_ARGUMENT_BYTES * argument_count)
}

/// Splits `items` into groups of at most [`MAX_GROUP_SIZE`] adjacent items with one key suffix.
fn group_by_suffix<T>(
    items: &[T],
    get_suffix: fn(&T) -> &'static str,
) -> impl Iterator<Item = (&'static str, &[T])> {
    items
        .chunk_by(move |left, right| get_suffix(left) == get_suffix(right))
        .flat_map(|same_key_items| same_key_items.chunks(MAX_GROUP_SIZE))
        .map(move |group| (get_suffix(&group[0]), group))
}
