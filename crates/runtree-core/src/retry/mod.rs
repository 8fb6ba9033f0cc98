//! Retries an ended run as a new root, which by default reuses everything that succeeded.
//!
//! A [`RetryPlanner`] examines the old run tree, and decides whether that is safe. [`RetryRun`] then
//! creates the root. Its code derives the ids of its children as the first run did, and
//! [`resolve_child`] decides for each whether it is reused or retried in turn.

mod children;
mod command;
mod plan;

pub use children::{ChildResolution, needs_late_examination, resolve_child};
pub use command::{RetryMode, RetryRun, build_deleted_retry_error};
pub use plan::{RetryPlan, RetryPlanner, TreePosition, reject_dead_lettered_batch};
