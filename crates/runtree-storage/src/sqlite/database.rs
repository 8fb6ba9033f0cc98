//! Runs reads and writes on blocking threads. Writes use group commit: concurrent writes share one
//! transaction and one fsync.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use parking_lot::Mutex;
use runtree_core::{Millis, Problem, schema::check_format_version, to_millis};
use rusqlite::{Connection, TransactionBehavior};
use tokio::{
    sync::{Notify, oneshot},
    time::Instant,
};

use super::{
    connection::{initialize_database, open_connection},
    errors::{build_shutdown_error, map_error},
};
use crate::Result;

/// Runs inside the batch's transaction.
type PendingWrite = Box<dyn FnOnce(&Connection) -> rusqlite::Result<CommitCallback> + Send>;
/// Sends a write's result to its caller, after the transaction has committed.
type CommitCallback = Box<dyn FnOnce() + Send>;

/// The value of SQLite's `synchronous` pragma that a write requires.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum SyncMode {
    /// No fsync at commit. For broker messages, which can be published again from the state store.
    #[default]
    Normal,
    /// The commit waits for an fsync.
    Full,
}

impl SyncMode {
    fn as_str(self) -> &'static str {
        match self {
            Self::Normal => "NORMAL",
            Self::Full => "FULL",
        }
    }
}

#[derive(Default)]
struct WriteBatch {
    writes: Vec<PendingWrite>,
    /// The strictest mode of `writes`.
    sync_mode: SyncMode,
    /// Set if the transaction fails, and shared with every caller in the batch.
    error: Arc<Mutex<Option<Problem>>>,
}

pub(super) struct Database {
    /// `None` for an in-memory database, which no other process can access.
    pub path: Option<PathBuf>,
    writer: Mutex<Connection>,
    /// `None` for an in-memory database, whose reads use `writer`.
    reader: Option<Mutex<Connection>>,
    next_batch: Mutex<WriteBatch>,
    /// Notified after each write batch of this process.
    pub write_notifier: Arc<Notify>,
    /// The time that an in-memory database's clock showed at `opened_at`.
    pub clock_origin: Millis,
    opened_at: Instant,
}

impl Database {
    pub fn open(path: Option<&Path>) -> Result<Self> {
        let convert_error = |error| map_error(path, &error);
        let mut writer = open_connection(path).map_err(convert_error)?;
        let stored_format = initialize_database(&mut writer).map_err(convert_error)?;
        check_format_version(stored_format)?;
        let reader = match path {
            Some(_) => Some(Mutex::new(open_connection(path).map_err(convert_error)?)),
            None => None,
        };
        Ok(Self {
            path: path.map(Path::to_owned),
            writer: Mutex::new(writer),
            reader,
            next_batch: Mutex::default(),
            write_notifier: Arc::default(),
            clock_origin: read_wall_clock(),
            opened_at: Instant::now(),
        })
    }

    pub fn is_in_memory(&self) -> bool {
        self.path.is_none()
    }

    pub fn now(&self) -> Millis {
        if self.is_in_memory() {
            // Tokio's clock, which a test can pause and advance.
            self.clock_origin + self.opened_at.elapsed().as_millis() as Millis
        } else {
            read_wall_clock()
        }
    }

    /// Runs `query` in a transaction, so that it sees one snapshot.
    pub async fn read<T: Send + 'static>(
        self: &Arc<Self>,
        query: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let database = self.clone();
        let task = tokio::task::spawn_blocking(move || {
            let mut connection = database.reader.as_ref().unwrap_or(&database.writer).lock();
            let result = connection.transaction().and_then(|transaction| query(&transaction));
            result.map_err(|error| map_error(database.path.as_deref(), &error))
        });
        task.await.unwrap_or_else(|_| Err(build_shutdown_error()))
    }

    /// Adds `operation` to the next batch. It runs even if the returned future is dropped.
    pub fn write<T, F>(
        self: &Arc<Self>,
        sync_mode: SyncMode,
        operation: F,
    ) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    {
        let (result_sender, result_receiver) = oneshot::channel();
        let batch_error = {
            let mut batch = self.next_batch.lock();
            batch.sync_mode = batch.sync_mode.max(sync_mode);
            batch.writes.push(Box::new(move |connection| {
                let value = operation(connection)?;
                Ok(Box::new(move || {
                    let _ = result_sender.send(value);
                }))
            }));
            batch.error.clone()
        };
        // The first task to lock the connection commits the whole batch.
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let database = self.clone();
            runtime.spawn_blocking(move || database.commit_next_batch());
        }
        async move {
            let result = result_receiver.await;
            result.map_err(|_| batch_error.lock().clone().unwrap_or_else(build_shutdown_error))
        }
    }

    /// Commits the pending writes, including those that no caller awaits.
    pub async fn flush_writes(self: &Arc<Self>) {
        let database = self.clone();
        let _ = tokio::task::spawn_blocking(move || database.commit_next_batch()).await;
    }

    fn commit_next_batch(&self) {
        if self.next_batch.lock().writes.is_empty() {
            return;
        }
        let mut connection = self.writer.lock();
        let WriteBatch { writes, sync_mode, error } = std::mem::take(&mut *self.next_batch.lock());
        if writes.is_empty() {
            return;
        }
        // A failed transaction drops the result senders before its error is stored. Holding the
        // lock makes the woken callers wait for that error.
        let mut batch_error = error.lock();
        match run_transaction(&mut connection, writes, sync_mode) {
            Ok(callbacks) => {
                for callback in callbacks {
                    callback();
                }
            }
            Err(error) => *batch_error = Some(map_error(self.path.as_deref(), &error)),
        }
        self.write_notifier.notify_one();
    }
}

/// Commits all of `writes`, or none of them.
fn run_transaction(
    connection: &mut Connection,
    writes: Vec<PendingWrite>,
    sync_mode: SyncMode,
) -> rusqlite::Result<Vec<CommitCallback>> {
    connection.pragma_update(None, "synchronous", sync_mode.as_str())?;
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let mut callbacks = Vec::with_capacity(writes.len());
    for write in writes {
        callbacks.push(write(&transaction)?);
    }
    transaction.commit()?;
    Ok(callbacks)
}

fn read_wall_clock() -> Millis {
    to_millis(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
}
