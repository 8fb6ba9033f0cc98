//! Optimistic transactions on one shard.
//!
//! A [`Command`] reads a [`RecordCache`], which may be stale or incomplete. A record that is not in
//! the cache reads as absent and is reported as missing: the caller then loads it and applies the
//! command again. The commit checks the version of every record that was read, so a result that
//! depends on stale data never takes effect.

mod command;
mod commit_builder;
mod effects;
mod record_cache;
mod replace;
mod state;

pub use command::{Command, RUN_OVERHEAD_BYTES, RemoveIndexEntry};
pub use effects::{Effects, PreparedCommit, StatusSpan};
pub use record_cache::RecordCache;
pub use replace::{InitializeCounters, ReplaceRecords, ReplaceResult};
pub use state::Transaction;
