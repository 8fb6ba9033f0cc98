//! Simulates the external services, such as the bank and the credit bureau, with a SQLite database.

use std::{
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, SystemTime},
};

use runtree::{Context, Permanent, Result};
use rusqlite::Connection;

const CREDIT_LIMIT_CENTS: u32 = 5_000_000;
const FAULT_POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Services {
    connection: Arc<Mutex<Connection>>,
    pub currency: Option<String>,
}

impl Services {
    pub fn open(database_path: impl AsRef<Path>, currency: Option<String>) -> Result<Self> {
        let connection = Connection::open(database_path)?;
        connection.execute_batch(include_str!("schema.sql"))?;
        Ok(Self { connection: Arc::new(Mutex::new(connection)), currency })
    }

    pub fn lock_database(&self) -> MutexGuard<'_, Connection> {
        self.connection.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn has_fault(&self, kind: &str, cx: &Context, loan_id: &str) -> Result<bool> {
        let sql = "SELECT 1 FROM faults WHERE kind = ? AND activity = ? AND loan_id = ?";
        Ok(self.lock_database().prepare(sql)?.exists([kind, cx.activity(), loan_id])?)
    }

    /// Logs a request, or fails if its service has an outage.
    fn accept_request(&self, cx: &Context, loan_id: &str) -> Result {
        if self.has_fault("outage", cx, loan_id)? {
            return Err(format!("the service of `{}` is unavailable", cx.activity()).into());
        }
        let values = (cx.activity(), loan_id, cx.id().to_string(), std::process::id());
        self.lock_database().execute("INSERT INTO requests VALUES (?, ?, ?, ?)", values)?;
        Ok(())
    }

    pub fn get_credit_limit(&self, cx: &Context, loan_id: &str) -> Result<u32> {
        self.accept_request(cx, loan_id)?;
        Ok(CREDIT_LIMIT_CENTS)
    }

    pub fn verify_identity(&self, cx: &Context, loan_id: &str, customer: &str) -> Result<bool> {
        self.accept_request(cx, loan_id)?;
        Ok(customer != "Anonymous")
    }

    /// Returns a percentage that differs between calls.
    pub fn get_interest_rate(&self) -> Result<f64> {
        let microseconds = SystemTime::UNIX_EPOCH.elapsed()?.subsec_micros();
        Ok(f64::from(400 + microseconds % 300) / 100.0)
    }

    pub fn send_email(&self, loan_id: &str, template: &str) -> Result {
        self.lock_database().execute("INSERT INTO emails VALUES (?, ?)", [loan_id, template])?;
        Ok(())
    }

    pub fn reserve_funds(&self, cx: &Context, loan_id: &str) -> Result {
        self.accept_request(cx, loan_id)?;
        self.lock_database().execute("INSERT OR IGNORE INTO reservations VALUES (?)", [loan_id])?;
        Ok(())
    }

    /// Has no effect once the funds have been paid out.
    pub fn release_funds(&self, cx: &Context, loan_id: &str) -> Result {
        self.accept_request(cx, loan_id)?;
        let sql = "DELETE FROM reservations
                   WHERE loan_id = ? AND loan_id NOT IN (SELECT idempotency_key FROM payouts)";
        self.lock_database().execute(sql, [loan_id])?;
        Ok(())
    }

    /// Pays out the funds that are reserved under `idempotency_key`, once for each key.
    pub async fn transfer_funds(&self, cx: &Context, idempotency_key: &str, cents: u32) -> Result {
        self.accept_request(cx, idempotency_key)?;
        // The update changes nothing, but makes a duplicate count as an affected row.
        let sql = "INSERT INTO payouts SELECT loan_id, ? FROM reservations WHERE loan_id = ?
                   ON CONFLICT DO UPDATE SET cents = cents";
        if self.lock_database().execute(sql, (cents, idempotency_key))? == 0 {
            return Err(format!("no funds are reserved for {idempotency_key}")).permanent();
        }
        while self.has_fault("no_response", cx, idempotency_key)? {
            tokio::time::sleep(FAULT_POLL_INTERVAL).await;
        }
        Ok(())
    }

    pub fn open_account(&self, cx: &Context, loan_id: &str, rate: f64) -> Result {
        self.accept_request(cx, loan_id)?;
        let sql = "INSERT OR IGNORE INTO accounts VALUES (?, ?)";
        self.lock_database().execute(sql, (loan_id, rate))?;
        Ok(())
    }
}
