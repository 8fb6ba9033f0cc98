//! Group commit for one shard. Commands that arrive while a commit is in flight are applied
//! together and form the next commit, so an idle shard adds no delay.
//!
//! Concurrency control is optimistic: a commit is a compare-and-swap on the versions of the records
//! that it read, and after a conflict its commands are applied again.

use std::{sync::Arc, time::Duration};

use runtree_core::{
    Code, PreparedCommit, Problem, RecordCache, Run, Shard, Transaction,
    schema::{Commit, CommitResult, Version},
    transaction::Command,
};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, timeout, timeout_at},
};

use super::{CommitterShared, generate_version, group_linger::GroupCommitLinger};
use crate::{Result, retry::Backoff};

/// A batch is closed at this estimated size, so that one commit does not block the store for long.
const MAX_BATCH_BYTES: usize = 4 << 20;
/// A batch that accesses more records than this is split, for the same reason.
const MAX_BATCH_RECORDS: usize = 16_384;
/// A batch with more conflicts than this is split, since smaller batches conflict less often.
const MAX_BATCH_CONFLICTS: u32 = 4;
/// How long commands without a waiting caller linger, to share the commit of an awaited command.
const UNAWAITED_LINGER: Duration = Duration::from_millis(20);
/// The record cache only saves reads, so it is cleared when it is larger than this or idle.
const MAX_CACHED_RECORDS: usize = 8_192;
const CACHE_IDLE_TIMEOUT: Duration = Duration::from_secs(10);

/// A [`PendingCommand`] with its command type erased, so that a batch can mix types.
trait ErasedCommand: Send {
    fn apply(&mut self, tx: &mut Transaction);
    /// Sends `commit_error` to the caller if there is one, and otherwise the result of the last
    /// `apply`.
    fn send_reply(self: Box<Self>, commit_error: Option<&Problem>);
    /// Whether the caller has stopped waiting for the reply.
    fn is_abandoned(&self) -> bool;
    fn is_closed_loop(&self) -> bool;
}

struct PendingCommand<C: Command> {
    command: C,
    result: Option<Result<C::Output>>,
    reply_sender: Option<oneshot::Sender<Result<C::Output>>>,
}

impl<C: Command> ErasedCommand for PendingCommand<C> {
    fn apply(&mut self, tx: &mut Transaction) {
        self.result = Some(self.command.apply(tx));
    }

    fn send_reply(self: Box<Self>, commit_error: Option<&Problem>) {
        let result = match commit_error {
            Some(error) => Some(Err(error.clone())),
            None => self.result,
        };
        if let (Some(reply_sender), Some(result)) = (self.reply_sender, result) {
            let _ = reply_sender.send(result);
        }
    }

    fn is_abandoned(&self) -> bool {
        self.reply_sender.as_ref().is_some_and(oneshot::Sender::is_closed)
    }

    fn is_closed_loop(&self) -> bool {
        C::IS_CLOSED_LOOP
    }
}

struct CommandEnvelope {
    pending: Box<dyn ErasedCommand>,
    cached_runs: Vec<(Version, Arc<Run>)>,
    size_bytes: usize,
    is_awaited: bool,
}

/// A no-op command, whose reply shows that all earlier commands have completed.
struct Flush;

impl Command for Flush {
    type Output = ();

    fn apply(&self, _: &mut Transaction) -> Result<()> {
        Ok(())
    }
}

#[derive(Clone)]
pub(super) struct ShardCommitter(mpsc::UnboundedSender<CommandEnvelope>);

impl ShardCommitter {
    pub fn start(shared: Arc<CommitterShared>, shard: Shard) -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        let committer = Self(sender.clone());
        tokio::spawn(async move {
            let task = ShardTask {
                shared: &shared,
                committer,
                shard,
                record_cache: RecordCache::default(),
                linger: GroupCommitLinger::new(shared.linger_warm_up_count),
            };
            shared.closed.run_until_cancelled(task.run(receiver)).await;
        });
        Self(sender)
    }

    pub fn commit_command<C: Command>(
        &self,
        command: C,
        cached_runs: Vec<(Version, Arc<Run>)>,
    ) -> impl Future<Output = Result<C::Output>> + use<C> {
        let (reply_sender, reply_receiver) = oneshot::channel();
        self.send_command(
            PendingCommand { command, result: None, reply_sender: Some(reply_sender) },
            cached_runs,
        );
        async {
            reply_receiver
                .await
                .unwrap_or_else(|_| Err(Code::Unreachable.with_message("the client is closed")))
        }
    }

    pub fn enqueue_command(&self, command: impl Command) {
        self.send_command(PendingCommand { command, result: None, reply_sender: None }, Vec::new());
    }

    pub async fn flush(&self) {
        let _ = self.commit_command(Flush, Vec::new()).await;
    }

    fn send_command(
        &self,
        pending: PendingCommand<impl Command>,
        cached_runs: Vec<(Version, Arc<Run>)>,
    ) {
        let size_bytes = pending.command.estimate_size_bytes();
        let is_awaited = pending.reply_sender.is_some();
        let _ = self.0.send(CommandEnvelope {
            pending: Box::new(pending),
            cached_runs,
            size_bytes,
            is_awaited,
        });
    }
}

struct ShardTask<'a> {
    shared: &'a Arc<CommitterShared>,
    committer: ShardCommitter,
    shard: Shard,
    record_cache: RecordCache,
    linger: GroupCommitLinger,
}

impl ShardTask<'_> {
    async fn run(mut self, mut receiver: mpsc::UnboundedReceiver<CommandEnvelope>) {
        while let Some(batch) = self.collect_batch(&mut receiver).await {
            let started_at = Instant::now();
            let closed_loop_count = batch.iter().filter(|pending| pending.is_closed_loop()).count();
            let mut batches = vec![batch];
            while let Some(mut batch) = batches.pop() {
                let result = self.commit_batch(&mut batch).await;
                if batches.is_empty() {
                    // This precedes the replies, or a caller that had already submitted again would
                    // be counted twice.
                    self.linger.record_commit(
                        closed_loop_count,
                        receiver.len(),
                        started_at.elapsed(),
                    );
                }
                match result {
                    Ok(BatchResult::Committed) => send_replies(batch, None),
                    // A batch with an unreadable record is bisected, so that only the commands that
                    // read the record fail.
                    Err(error) if error.code() != Code::Unreadable || batch.len() <= 1 => {
                        send_replies(batch, Some(&error));
                    }
                    Ok(BatchResult::Split) | Err(_) => {
                        // The stack yields the first half first, which keeps the commands in order.
                        let second_half = batch.split_off(batch.len() / 2);
                        batches.extend([second_half, batch]);
                    }
                }
            }
            if self.record_cache.record_count() > MAX_CACHED_RECORDS {
                self.record_cache = RecordCache::default();
            }
        }
    }

    /// Waits for a command, and collects the batch that begins with it. Returns `None` if the
    /// channel is closed.
    async fn collect_batch(
        &mut self,
        receiver: &mut mpsc::UnboundedReceiver<CommandEnvelope>,
    ) -> Option<Vec<Box<dyn ErasedCommand>>> {
        let mut next_envelope = match timeout(CACHE_IDLE_TIMEOUT, receiver.recv()).await {
            Ok(first) => first,
            Err(_) => {
                self.record_cache = RecordCache::default();
                receiver.recv().await
            }
        };
        let mut batch = Vec::new();
        let mut batch_bytes = 0;
        let mut is_awaited = false;
        let deadline = Instant::now() + UNAWAITED_LINGER;
        while let Some(envelope) = next_envelope {
            for (version, run) in envelope.cached_runs {
                self.record_cache.insert_run(version, run);
            }
            batch.push(envelope.pending);
            batch_bytes += envelope.size_bytes;
            is_awaited |= envelope.is_awaited;
            next_envelope = if batch_bytes >= MAX_BATCH_BYTES {
                None
            } else if is_awaited {
                self.receive_next_command(batch.len(), receiver).await
            } else {
                timeout_at(deadline, receiver.recv()).await.ok().flatten()
            };
        }
        (!batch.is_empty()).then_some(batch)
    }

    /// Returns the next command for a batch that a caller awaits, if one is available or expected.
    async fn receive_next_command(
        &mut self,
        collected_count: usize,
        receiver: &mut mpsc::UnboundedReceiver<CommandEnvelope>,
    ) -> Option<CommandEnvelope> {
        let expected_command =
            self.linger.receive_expected_command(collected_count, receiver).await;
        if let Some(envelope) = expected_command.or_else(|| receiver.try_recv().ok()) {
            return Some(envelope);
        }
        // Tasks that are ready to run may be about to send commands.
        tokio::task::yield_now().await;
        receiver.try_recv().ok()
    }

    /// Applies and commits `batch`, and repeats that after each cache miss or conflict. Abandoned
    /// commands are removed before each iteration.
    async fn commit_batch(
        &mut self,
        batch: &mut Vec<Box<dyn ErasedCommand>>,
    ) -> Result<BatchResult> {
        let mut backoff = Backoff::new();
        let mut conflict_count = 0;
        loop {
            batch.retain(|pending| !pending.is_abandoned());
            let mut tx = Transaction::new(&self.record_cache, self.shard, self.shared.clock.now());
            if self.shared.effects.scope.get().is_some() {
                tx.disable_direct_claim();
            }
            for (index, pending) in batch.iter_mut().enumerate() {
                if index > 0
                    && (tx.record_count() > MAX_BATCH_RECORDS
                        || conflict_count > MAX_BATCH_CONFLICTS)
                {
                    return Ok(BatchResult::Split);
                }
                pending.apply(&mut tx);
            }
            let fetched_records = match tx.prepare_commit(generate_version()) {
                Err(missing_keys) => match self.shared.store.read_records(&missing_keys).await {
                    Ok(records) => missing_keys.into_iter().zip(records).collect(),
                    Err(error) => {
                        self.back_off_if_transient(error, &mut backoff).await?;
                        continue;
                    }
                },
                Ok(prepared) => {
                    match self.commit_with_retries(&prepared, batch, &mut backoff).await? {
                        CommitResult::Conflict(current_records) => {
                            conflict_count += 1;
                            current_records
                        }
                        CommitResult::Applied => {
                            self.record_cache.apply_commit(&prepared);
                            self.shared.effects.run_effects(prepared.effects, &self.committer);
                            return Ok(BatchResult::Committed);
                        }
                    }
                }
            };
            for (key, record) in fetched_records {
                self.record_cache.insert_record(key, record.as_deref())?;
            }
        }
    }

    /// Sends the commit until the state store responds, the error is permanent, or every command of
    /// `batch` is abandoned.
    async fn commit_with_retries(
        &self,
        PreparedCommit { commit, version, .. }: &PreparedCommit,
        batch: &mut [Box<dyn ErasedCommand>],
        backoff: &mut Backoff,
    ) -> Result<CommitResult> {
        let Commit {
            checks, puts, deletes, added_entries, removed_entries, counter_deltas, ..
        } = commit;
        let operation_count = checks.len()
            + puts.len()
            + deletes.len()
            + added_entries.len()
            + removed_entries.len()
            + counter_deltas.len();
        if operation_count == 0 {
            return Ok(CommitResult::Applied);
        }
        loop {
            match self.shared.store.commit(commit).await {
                Ok(result) => {
                    if self.shared.last_store_error.lock().take().is_some() {
                        tracing::info!("the state store is available again");
                    }
                    // After a lost response, the retry conflicts with this commit's own version.
                    if result.was_applied(*version) {
                        return Ok(CommitResult::Applied);
                    }
                    return Ok(result);
                }
                Err(error) if batch.iter().all(|pending| pending.is_abandoned()) => {
                    return Err(error);
                }
                Err(error) => self.back_off_if_transient(error, backoff).await?,
            }
        }
    }

    /// Sleeps for the next back-off delay if `error` is transient, and otherwise returns `error`.
    async fn back_off_if_transient(&self, error: Problem, backoff: &mut Backoff) -> Result<()> {
        if !error.is_transient() {
            return Err(error);
        }
        if self.shared.last_store_error.lock().replace(error.clone()).is_none() {
            tracing::warn!("waiting for the state store: {error}");
        }
        backoff.sleep().await;
        Ok(())
    }
}

enum BatchResult {
    Committed,
    /// The batch accesses too many records, or conflicts too often, to be one commit.
    Split,
}

fn send_replies(batch: Vec<Box<dyn ErasedCommand>>, commit_error: Option<&Problem>) {
    for pending in batch {
        pending.send_reply(commit_error);
    }
}
