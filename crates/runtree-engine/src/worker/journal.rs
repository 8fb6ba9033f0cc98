//! Loads and appends to the journal of an attempt's run. See [`runtree_core::journal`].

use std::sync::{Arc, OnceLock};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use runtree_core::{
    Id, Json,
    journal::{Journal, Operation, Recorded, WriteJournal, list_page_keys},
    schema::{OperationKind, OperationResult},
    transaction::Command,
    types::HashSet,
};

use super::{attempt::Attempt, operation::build_attempt_over_error};
use crate::{Result, retry::retry_indefinitely};

type JournalRead = Shared<BoxFuture<'static, Result<Arc<Mutex<Journal>>>>>;

/// The state of an attempt's recorded operations. It is allocated on first use.
#[derive(Default)]
pub(super) struct RecordedOperations {
    /// Any operation can drive the read, so none is blocked by one that is no longer polled.
    journal: OnceLock<JournalRead>,
    pub executing_steps: Mutex<HashSet<Arc<str>>>,
    /// Held until the result of taking a signal is in `journal`, even if its wait is dropped.
    pub signal_lock: tokio::sync::Mutex<()>,
}

/// An operation whose result has not been delivered. If it is dropped, the next operation of that name
/// gets its occurrence.
pub(super) struct UndeliveredOperation<'a> {
    pub attempt: &'a Attempt,
    pub operation: Operation,
    pub is_delivered: bool,
}

impl Drop for UndeliveredOperation<'_> {
    fn drop(&mut self) {
        if let Some(journal) = self.attempt.get_loaded_journal().filter(|_| !self.is_delivered) {
            journal.lock().abandon_operation(&self.operation);
        }
    }
}

impl Attempt {
    pub(super) fn get_recorded_operations(&self) -> &RecordedOperations {
        self.recorded_operations.get_or_init(Box::default)
    }

    /// Returns the journal, which the first call reads.
    pub(super) async fn load_journal(&self) -> Result<&Mutex<Journal>> {
        let read = self.get_recorded_operations().journal.get_or_init(|| {
            let (reader, run) = (self.engine().reader.clone(), self.run.clone());
            let read_journal = async move {
                let keys = list_page_keys(&run);
                let pages = retry_indefinitely(|| reader.read_records(&keys)).await?;
                Ok(Arc::new(Mutex::new(Journal::load(&run, pages))))
            };
            read_journal.boxed().shared()
        });
        if self.get_loaded_journal().is_none() {
            read.clone().await?;
        }
        Ok(self.get_loaded_journal().expect("the read has succeeded"))
    }

    pub(super) fn get_loaded_journal(&self) -> Option<&Mutex<Journal>> {
        self.recorded_operations.get()?.journal.get()?.peek()?.as_deref().ok()
    }

    /// Returns the journal, unless it is certainly empty.
    pub(super) async fn load_existing_journal(&self) -> Result<Option<&Mutex<Journal>>> {
        if self.run.metadata().journal.is_none() {
            return Ok(self.get_loaded_journal());
        }
        self.load_journal().await.map(Some)
    }

    /// Begins the next occurrence of the operation `name`, and returns what is recorded for it.
    pub(super) async fn begin_recorded(
        &self,
        kind: OperationKind,
        name: Arc<str>,
    ) -> Result<(Operation, Recorded)> {
        let mut journal = self.load_journal().await?.lock();
        let operation = journal.begin_operation(kind, name);
        let recorded = journal.get_recorded(&operation);
        if recorded == Recorded::Nothing && kind.is_limited() {
            journal.check_limits()?;
        }
        Ok((operation, recorded))
    }

    /// Commits `command`, even if the returned future is dropped.
    pub(super) fn commit_detached<C: Command>(
        &self,
        command: C,
    ) -> impl Future<Output = Result<C::Output>> + use<C> {
        let commit = self.engine().committer.commit_command(self.run.id.shard(), command);
        let task = self.session.worker.runtime.spawn(commit);
        async { task.await.unwrap_or_else(|_| Err(build_attempt_over_error())) }
    }

    /// Records the result of each operation, where `None` is a timeout, and returns once they are
    /// durable.
    pub(super) async fn record_results(
        &self,
        results: Vec<(Operation, Option<OperationResult>)>,
    ) -> Result<()> {
        let journal = self.load_journal().await?;
        let commit = {
            // The command is sent under the lock, so that the pages are written in order.
            let mut journal = journal.lock();
            let prepare_write = |(operation, result)| {
                let write = journal.prepare_write(&operation, result);
                journal.insert_entry(write.position, write.entry.clone());
                write
            };
            let writes = results.into_iter().map(prepare_write).collect();
            self.commit_detached(WriteJournal {
                run_id: self.run.id,
                attempt: self.run.attempt,
                writes,
            })
        };
        commit.await
    }

    pub(super) async fn record_value(&self, operation: Operation, value: Json) -> Result<()> {
        self.record_results(vec![(operation, Some(OperationResult::Value(value)))]).await
    }

    /// Performs an effect outside the run once, however many attempts request it, and returns its
    /// result. `identity` is its target and its value.
    ///
    /// `perform` gets an idempotency key that is the same in every attempt. The key covers a crash
    /// before the result is recorded, and the record covers the time after the key has expired.
    pub async fn perform_once<F: Future<Output = Result<Json>>>(
        self: &Arc<Self>,
        operation_name: &'static str,
        identity: Id,
        perform: impl Fn(String) -> F,
    ) -> Result<Json> {
        let _guard = self.begin_operation(operation_name).await?;
        let name = format!("{operation_name}/{identity}");
        let (operation, recorded) = self.begin_recorded(OperationKind::Effect, name.into()).await?;
        if let Recorded::Result(OperationResult::Value(value)) = recorded {
            return Ok(value);
        }
        let key = format!("{}/{identity}/{}", self.run.get_origin_id(), operation.occurrence);
        // After an error the code may repeat the request, and a replay must see the two as one.
        let mut undelivered = UndeliveredOperation {
            attempt: self,
            operation: operation.clone(),
            is_delivered: false,
        };
        let value = retry_indefinitely(|| async {
            if self.is_over() {
                return Err(build_attempt_over_error());
            }
            perform(key.clone()).await
        })
        .await?;
        self.record_value(operation, value.clone()).await?;
        undelivered.is_delivered = true;
        Ok(value)
    }
}
