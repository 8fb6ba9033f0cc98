//! Retention: how much ended runs may use, and their deletion.

mod budget;
mod delete;
mod frontier;
mod policy;

pub use budget::{
    DEFAULT_MAX_BYTES, MIN_AGE_FOR_BYTES_MS, RECENT_AGE_MS, compute_byte_budget, get_max_bytes,
    is_failure,
};
pub use delete::DeleteRuns;
pub use frontier::ScanFrontier;
pub use policy::{
    DeletionCriteria, Excess, TreeUsages, Usage, exclude_replayable_roots, merge_scoped_settings,
};
