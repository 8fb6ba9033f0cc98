//! Maps SQLite's errors to errors that name the database.

use std::path::Path;

use runtree_core::{Code, Problem};
use rusqlite::ErrorCode;

/// `path` is `None` for an in-memory database.
pub(super) fn map_error(path: Option<&Path>, error: &rusqlite::Error) -> Problem {
    let code = match error.sqlite_error_code() {
        Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt) => Code::Unreadable,
        Some(ErrorCode::ReadOnly | ErrorCode::PermissionDenied | ErrorCode::CannotOpen) => {
            Code::Denied
        }
        _ => Code::Unreachable,
    };
    let location = path.unwrap_or(Path::new("memory")).display();
    code.with_message(format!("the embedded store in {location} cannot be used: {error}"))
}

/// The error of a call whose task was dropped, as when the runtime shuts down.
pub(super) fn build_shutdown_error() -> Problem {
    Code::Unreachable.with_message("the embedded store is closing")
}
