//! Tests the `loan` example.

#[path = "../../loan/process.rs"]
mod process;
#[path = "../../loan/services.rs"]
mod services;

mod deployment;
mod kit;

use rusqlite::types::FromSql;

use self::services::Services;

impl Services {
    /// Returns the first column of each row of `sql`.
    fn query_column<T: FromSql>(&self, sql: &str) -> Vec<T> {
        let database = self.lock_database();
        let mut statement = database.prepare(sql).unwrap();
        statement.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
    }

    /// Counts the rows of `source`, which is the part of a query after `FROM`.
    fn count_rows(&self, source: &str) -> usize {
        self.query_column::<u32>(&format!("SELECT count(*) FROM {source}"))[0] as usize
    }

    fn add_fault(&self, kind: &str, activity: &str, loan_id: &str) {
        let sql = "INSERT INTO faults VALUES (?, ?, ?)";
        self.lock_database().execute(sql, [kind, activity, loan_id]).unwrap();
    }

    fn remove_faults(&self, kind: &str, activity: &str) {
        let sql = "DELETE FROM faults WHERE kind = ? AND activity = ?";
        self.lock_database().execute(sql, [kind, activity]).unwrap();
    }
}
