//! Reads Redis's memory usage from `INFO`.

use redis::InfoDict;
use runtree_core::schema::MemoryUsage;

fn get_node_usage(info: &InfoDict) -> Option<MemoryUsage> {
    let limit_bytes = info.get("maxmemory").filter(|limit| *limit > 0)?;
    Some(MemoryUsage { used_bytes: info.get("used_memory")?, limit_bytes })
}

/// Returns the reason to refuse new root runs, if the node is nearly full.
pub(super) fn get_full_reason(info: &InfoDict) -> Option<String> {
    let MemoryUsage { used_bytes, limit_bytes } = get_node_usage(info)?;
    (used_bytes > limit_bytes / 10 * 9).then(|| {
        format!("Redis uses {used_bytes} bytes, over 90% of its maxmemory of {limit_bytes}")
    })
}

/// Returns the usage of the fullest primary multiplied by the number of primaries, because one full
/// primary stops all new root runs.
pub(super) fn get_usage(primaries: &[InfoDict]) -> Option<MemoryUsage> {
    let get_permille = |usage: &MemoryUsage| usage.used_bytes * 1_000 / usage.limit_bytes;
    let fullest = primaries.iter().filter_map(get_node_usage).max_by_key(get_permille)?;
    let primary_count = primaries.len() as u64;
    Some(MemoryUsage {
        used_bytes: fullest.used_bytes * primary_count,
        limit_bytes: fullest.limit_bytes * primary_count,
    })
}
