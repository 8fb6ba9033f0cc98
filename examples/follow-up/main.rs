//! A parent that records an entry, and queues children for success, failure and either outcome.
//!
//!     cargo run --bin follow-up -- run record --input '{"entry": "rent", "date": "2027-01-31"}'
//!
//! Add `"fail": true` to make the parent fail. The rows are in `entries.db`, or the file that
//! `ENTRIES_DB` names.

use std::sync::{Arc, Mutex};

use runtree::{Activity, Context, Result, When};
use rusqlite::Connection;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct Entry {
    entry: String,
    date: String,
    #[serde(default)]
    fail: bool,
}

const RECORD: Activity<Entry> = Activity::new("record").required(&["entry", "date"]);
const CONFIRM: Activity = Activity::new("confirm");
const REVERSE: Activity = Activity::new("reverse");
const AUDIT: Activity = Activity::new("audit");

/// These statements are fast enough to run in async code. Use `register_blocking` for slow ones.
#[derive(Clone)]
struct Database(Arc<Mutex<Connection>>);

impl Database {
    fn open() -> Result<Self> {
        let connection =
            Connection::open(std::env::var("ENTRIES_DB").unwrap_or("entries.db".into()))?;
        connection.execute_batch(include_str!("schema.sql"))?;
        Ok(Self(Arc::new(Mutex::new(connection))))
    }

    fn execute(&self, sql: &str, values: &[&str]) -> Result {
        let connection = self.0.lock().map_err(|_| "the connection is poisoned")?;
        connection.execute(sql, rusqlite::params_from_iter(values))?;
        Ok(())
    }
}

async fn record_entry(cx: Context, Entry { entry, date, fail }: Entry, db: Database) -> Result {
    // Queue the children first, so that the row never exists without its compensation.
    cx.queue(CONFIRM, ()).await?;
    cx.queue(REVERSE, ()).when(When::Failure).await?;
    cx.queue(AUDIT, ()).when(When::Always).await?;
    // The run id is the primary key, which makes the insert idempotent across attempts.
    let sql = "INSERT OR IGNORE INTO entries (run, entry, date) VALUES (?, ?, ?)";
    db.execute(sql, &[&cx.id().to_string(), &entry, &date])?;
    if fail {
        return Err(format!("{entry} was refused").into());
    }
    Ok(())
}

async fn set_state(cx: Context, db: Database, state: &str) -> Result {
    let parent_id = cx.parent_id().ok_or("this activity must be a child of `record`")?;
    db.execute("UPDATE entries SET state = ? WHERE run = ?", &[state, &parent_id.to_string()])
}

async fn audit_entry(cx: Context, _: (), db: Database) -> Result {
    let parent = cx.parent().await?.ok_or("this activity must be a child of `record`")?;
    let status = parent.status.to_string();
    db.execute("UPDATE entries SET audit = ? WHERE run = ?", &[&status, &parent.id.to_string()])
}

fn main() -> std::process::ExitCode {
    runtree_cli::main(async |worker| {
        let db = Database::open()?;
        Ok(worker
            .register_with(RECORD, db.clone(), record_entry)
            .register_with(CONFIRM, db.clone(), |cx, (), db| set_state(cx, db, "confirmed"))
            .register_with(REVERSE, db.clone(), |cx, (), db| set_state(cx, db, "reversed"))
            .register_with(AUDIT, db, audit_entry))
    })
}
