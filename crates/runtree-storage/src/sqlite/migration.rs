//! Renames a database's tables from their format 1 names to the current ones.

use bytes::Bytes;
use runtree_core::schema::RecordKind;
use rusqlite::Connection;

use super::{connection::read_format, read_blob};
use crate::schema::sqlite::{FORMAT_2_TABLE_RENAMES, FORMAT_PRAGMA};

/// Returns `None` unless the database has format 1.
pub(super) fn read_format_1_workers(
    connection: &Connection,
) -> rusqlite::Result<Option<Vec<Bytes>>> {
    if read_format(connection)? != 1 {
        return Ok(None);
    }
    let mut select = connection.prepare("SELECT value FROM records WHERE kind = ?")?;
    select.query_map([RecordKind::Worker as u8], read_blob)?.collect::<Result<_, _>>().map(Some)
}

/// Runs in one transaction. Every statement of a 0.1.0 process then fails with "no such table".
pub(super) fn rename_tables(connection: &Connection) -> rusqlite::Result<()> {
    if read_format(connection)? != 1 {
        return Ok(());
    }
    for (old_name, new_name) in FORMAT_2_TABLE_RENAMES {
        connection.execute_batch(&format!("ALTER TABLE {old_name} RENAME TO {new_name}"))?;
    }
    connection.pragma_update(None, FORMAT_PRAGMA, 2)
}
