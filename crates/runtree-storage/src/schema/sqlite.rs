//! The names of tables and columns in SQLite. `sqlite.sql` defines them, and the statements in
//! [`crate::sqlite`] refer to them.

/// Creates the tables of a new database.
pub const CREATE_TABLES_SQL: &str = include_str!("sqlite.sql");

/// The pragma that stores the format number. It is 0 in a new database.
pub const FORMAT_PRAGMA: &str = "user_version";

/// The format 1 name and the format 2 name of each table that the migration renames.
pub const FORMAT_2_TABLE_RENAMES: [(&str, &str); 4] = [
    ("records", "records_v2"),
    ("entries", "entries_v2"),
    ("counts", "counts_v2"),
    ("messages", "messages_v2"),
];
