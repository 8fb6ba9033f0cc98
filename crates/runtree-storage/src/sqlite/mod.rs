//! The embedded store: one SQLite file as both state store and broker, shared by the processes of
//! one machine.

mod broker;
mod connection;
mod consumer;
mod database;
mod errors;
mod events;
mod files;
mod messages;
mod migration;
mod state_store;

use std::{path::Path, sync::Arc};

use bytes::Bytes;
use runtree_core::{Code, Millis};

use self::{database::Database, events::EventBus};
use crate::Result;

/// A handle to the embedded store. Clones share the connections.
#[derive(Clone)]
pub struct Sqlite {
    database: Arc<Database>,
    event_bus: Arc<EventBus>,
}

impl Sqlite {
    /// Opens the database at `path`, and creates it and its directory if they are missing. Only
    /// their owner has access to them.
    pub async fn open(path: &Path) -> Result<Self> {
        let path = path.to_owned();
        let open_task = tokio::task::spawn_blocking(move || {
            files::prepare_files(&path)?;
            Database::open(Some(&path)).map(Self::new)
        });
        open_task
            .await
            .unwrap_or_else(|error| Err(Code::Unreachable.with_message(error.to_string())))
    }

    /// Opens an in-memory store. Its clock starts at `now` and advances with tokio's clock, which a
    /// test can pause.
    pub fn open_in_memory(now: Millis) -> Result<Self> {
        let mut database = Database::open(None)?;
        database.clock_origin = now;
        Ok(Self::new(database))
    }

    fn new(database: Database) -> Self {
        Self { database: Arc::new(database), event_bus: Arc::default() }
    }
}

/// Reads the first column of `row`, which must be a `BLOB`.
fn read_blob(row: &rusqlite::Row) -> rusqlite::Result<Bytes> {
    row.get::<_, Vec<u8>>(0).map(Bytes::from)
}
