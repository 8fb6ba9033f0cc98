//! How many bytes ended runs may use, and which run trees are deleted first.

use crate::{
    schema::{MemoryUsage, NamespaceSettings, Run},
    types::{Millis, Status},
};

/// The budget where neither `max_bytes` nor the store sets one.
pub const DEFAULT_MAX_BYTES: u64 = 2 << 30;

/// The minimum age at which `max_runs` deletes a run, so that a client can still read its result.
pub const RECENT_AGE_MS: Millis = 10 * 60 * 1_000;
/// The minimum age at which the byte budget deletes a run. It is shorter, because that budget
/// protects the state store.
pub const MIN_AGE_FOR_BYTES_MS: Millis = 10_000;

/// `max_bytes`, or by default half of the store's memory limit.
pub fn get_max_bytes(settings: NamespaceSettings, memory: Option<MemoryUsage>) -> u64 {
    settings.max_bytes.or(memory.map(|memory| memory.limit_bytes / 2)).unwrap_or(DEFAULT_MAX_BYTES)
}

/// The bytes that ended runs may use now, given that they use `retained_bytes`.
///
/// Above three quarters of its memory limit the store is close to rejecting new roots, so the
/// budget shrinks by the excess. A namespace that uses under a tenth of the limit is not the cause,
/// and keeps its runs.
pub fn compute_byte_budget(
    settings: NamespaceSettings,
    memory: Option<MemoryUsage>,
    retained_bytes: u64,
) -> u64 {
    let max_bytes = get_max_bytes(settings, memory);
    match memory {
        Some(MemoryUsage { used_bytes, limit_bytes }) if used_bytes > limit_bytes / 4 * 3 => {
            let excess_bytes = used_bytes - limit_bytes / 4 * 3;
            max_bytes.min(retained_bytes.saturating_sub(excess_bytes).max(limit_bytes / 10))
        }
        _ => max_bytes,
    }
}

/// Whether this run makes its tree one of those that are deleted last.
pub fn is_failure(run: &Run) -> bool {
    run.status == Status::Failed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn budget_follows_the_memory_limit_and_shrinks_under_pressure() {
        let compute_budget = |max_bytes, used_bytes, retained_bytes| {
            let settings = NamespaceSettings { max_bytes, ..NamespaceSettings::default() };
            let memory = MemoryUsage { used_bytes, limit_bytes: 1_000 };
            compute_byte_budget(settings, Some(memory), retained_bytes)
        };
        assert_eq!(compute_budget(None, 700, 400), 500);
        assert_eq!(compute_budget(Some(5_000), 700, 650), 5_000);
        assert_eq!(compute_budget(Some(5_000), 850, 800), 700);
        assert_eq!(compute_budget(None, 990, 50), 100);
        assert_eq!(compute_byte_budget(NamespaceSettings::default(), None, 0), DEFAULT_MAX_BYTES);
    }
}
