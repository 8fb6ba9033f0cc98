//! Opens SQLite connections, and initializes a new database.

use std::{path::Path, time::Duration};

use runtree_core::schema::FORMAT_VERSION;
use rusqlite::{Connection, ErrorCode, TransactionBehavior};

use crate::schema::sqlite::{CREATE_TABLES_SQL, FORMAT_PRAGMA};

/// SQLite's own busy handler backs off to 100 ms, which starves a process that competes with a busy
/// one. This interval is constant.
const BUSY_RETRY_INTERVAL: Duration = Duration::from_micros(250);
/// About 4 s in total.
const MAX_BUSY_RETRIES: i32 = 15_000;
const WAL_SWITCH_RETRY_INTERVAL: Duration = Duration::from_millis(10);
/// About 2 s in total.
const MAX_WAL_SWITCH_RETRIES: u32 = 200;
/// More than the number of distinct statements that this crate caches.
const STATEMENT_CACHE_CAPACITY: usize = 32;
/// About 16 MB: four times SQLite's default, for fewer checkpoints.
const WAL_CHECKPOINT_PAGES: u32 = 4_000;
/// The size to which the WAL is truncated after a large transaction: twice the checkpoint size.
const WAL_SIZE_LIMIT_BYTES: u32 = 32 << 20;

/// Opens the database at `path`, or a new in-memory database if `path` is `None`.
pub(super) fn open_connection(path: Option<&Path>) -> rusqlite::Result<Connection> {
    let mut connection = match path {
        Some(path) => Connection::open(path)?,
        None => Connection::open_in_memory()?,
    };
    connection.busy_handler(Some(|retry_count| {
        std::thread::sleep(BUSY_RETRY_INTERVAL);
        retry_count < MAX_BUSY_RETRIES
    }))?;
    connection.set_prepared_statement_cache_capacity(STATEMENT_CACHE_CAPACITY);
    connection.pragma_update(None, "journal_size_limit", WAL_SIZE_LIMIT_BYTES)?;
    connection.pragma_update(None, "wal_autocheckpoint", WAL_CHECKPOINT_PAGES)?;
    Ok(connection)
}

/// Creates the tables if the database is new. Returns the database's format number.
pub(super) fn initialize_database(connection: &mut Connection) -> rusqlite::Result<u32> {
    if read_format(connection)? == 0 {
        enable_wal_mode(connection)?;
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        // Another process may have created the tables before this one got the write lock.
        if read_format(&transaction)? == 0 {
            transaction.execute_batch(CREATE_TABLES_SQL)?;
            transaction.pragma_update(None, FORMAT_PRAGMA, FORMAT_VERSION)?;
        }
        transaction.commit()?;
    }
    read_format(connection)
}

pub(super) fn read_format(connection: &Connection) -> rusqlite::Result<u32> {
    connection.pragma_query_value(None, FORMAT_PRAGMA, |row| row.get(0))
}

/// If two processes switch a new database at once, SQLite returns `SQLITE_BUSY` without calling the
/// busy handler, so this has its own retry loop.
fn enable_wal_mode(connection: &Connection) -> rusqlite::Result<()> {
    let mut retry_count = 0;
    while let Err(error) = connection.pragma_update(None, "journal_mode", "WAL") {
        let is_busy = error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy);
        if !is_busy || retry_count == MAX_WAL_SWITCH_RETRIES {
            return Err(error);
        }
        retry_count += 1;
        std::thread::sleep(WAL_SWITCH_RETRY_INTERVAL);
    }
    Ok(())
}
