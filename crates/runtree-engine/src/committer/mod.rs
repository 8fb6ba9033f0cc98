//! The write path of a process: it applies commands, commits them in groups for each shard, and
//! performs their effects. Only a worker's heartbeat bypasses it.

mod effects;
mod group_linger;
mod publish_delay;
mod shard;

use std::sync::Arc;

use parking_lot::Mutex;
use runtree_core::{
    Code, Problem, Run, SHARD_COUNT, Shard,
    outbox::RemoveOutboxEntry,
    schema::{ABSENT_VERSION, OutboxEntry, Version},
    transaction::Command,
};
use runtree_storage::StateStore;
use tokio_util::sync::CancellationToken;

pub use self::effects::EffectRunner;
use self::shard::ShardCommitter;
use crate::{Result, clock::Clock, config::STORE_TIMEOUT};

/// The state shared by the tasks of all shards.
struct CommitterShared {
    store: Arc<dyn StateStore>,
    clock: Arc<Clock>,
    effects: Arc<EffectRunner>,
    linger_warm_up_count: Option<u64>,
    /// The state store's latest transient error. The next commit that gets a response clears it.
    last_store_error: Mutex<Option<Problem>>,
    closed: CancellationToken,
}

pub struct Committer {
    shared: Arc<CommitterShared>,
    shards: Vec<ShardCommitter>,
}

impl Committer {
    /// Starts a task for each shard, which stops when `closed` is cancelled.
    pub fn start(
        store: Arc<dyn StateStore>,
        clock: Arc<Clock>,
        effects: EffectRunner,
        linger_warm_up_count: Option<u64>,
        closed: CancellationToken,
    ) -> Self {
        let shared = Arc::new(CommitterShared {
            store,
            clock,
            effects: Arc::new(effects),
            linger_warm_up_count,
            last_store_error: Mutex::default(),
            closed,
        });
        let shards =
            (0..SHARD_COUNT).map(|shard| ShardCommitter::start(shared.clone(), shard)).collect();
        Self { shared, shards }
    }

    /// Commits `command`, after the commands sent earlier to `shard`.
    ///
    /// It retries for as long as the state store is unavailable. If the future is dropped, the
    /// command may or may not take effect.
    pub fn commit_command<C: Command>(
        &self,
        shard: Shard,
        command: C,
    ) -> impl Future<Output = Result<C::Output>> + use<C> {
        self.commit_with_cached_runs(shard, command, Vec::new())
    }

    /// Like [`Committer::commit_command`], but seeds the record cache with `cached_runs`, which
    /// saves reading them. They may be stale.
    pub fn commit_with_cached_runs<C: Command>(
        &self,
        shard: Shard,
        command: C,
        cached_runs: Vec<(Version, Arc<Run>)>,
    ) -> impl Future<Output = Result<C::Output>> + use<C> {
        self.shards[usize::from(shard)].commit_command(command, cached_runs)
    }

    /// Like [`Committer::commit_command`], but fails after [`STORE_TIMEOUT`].
    pub async fn commit_with_timeout<C: Command>(
        &self,
        shard: Shard,
        command: C,
    ) -> Result<C::Output> {
        self.run_with_timeout(self.commit_command(shard, command)).await
    }

    /// Awaits `commit` for at most [`STORE_TIMEOUT`]. On a timeout it returns the state store's
    /// latest error, if there is one.
    pub async fn run_with_timeout<T>(&self, commit: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::time::timeout(STORE_TIMEOUT, commit).await.unwrap_or_else(|_| {
            let build_timeout_error = || {
                Code::Unreachable.with_message(format!(
                    "the state store did not respond within {STORE_TIMEOUT:?}"
                ))
            };
            Err(self.shared.last_store_error.lock().clone().unwrap_or_else(build_timeout_error))
        })
    }

    /// Queues `command` for the next commit of `shard`, and discards its result.
    pub fn enqueue_command(&self, shard: Shard, command: impl Command) {
        self.shards[usize::from(shard)].enqueue_command(command);
    }

    /// Removes an outbox entry whose runs are no longer pending, without waiting for the commit.
    pub fn remove_outbox_entry(&self, outbox_entry: OutboxEntry) {
        self.enqueue_command(
            outbox_entry.shard(),
            RemoveOutboxEntry {
                outbox_entry,
                should_republish_pending: self.shared.effects.may_lose_commits,
            },
        );
    }

    /// Waits until all commands sent earlier have completed.
    pub async fn flush(&self) {
        futures_util::future::join_all(self.shards.iter().map(ShardCommitter::flush)).await;
    }
}

/// Generates the random version that a commit gives to the records that it writes.
pub fn generate_version() -> Version {
    fastrand::u64(ABSENT_VERSION + 1..)
}
