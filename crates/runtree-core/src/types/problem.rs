//! The error that every layer reports.

use serde::{Deserialize, Serialize};

use super::limits;

/// An error: a stable [`Code`], and a message that names the cause.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Problem {
    code: Code,
    message: String,
}

/// The kinds of [`Problem`]. Their names are stable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Code {
    /// A value is malformed, has the wrong type or lacks a required input.
    InvalidInput,
    /// A setting or a definition is invalid.
    InvalidSetting,
    /// A limit of size, nesting or depth was exceeded.
    OverLimit,
    /// The catalog has no such activity.
    UnknownActivity,
    /// The activity is not marked `external`, so other services may not start it.
    NotExternal,
    /// No such inbox is declared.
    UnknownInbox,
    /// The inbox has no such item.
    UnknownItem,
    /// The catalog has no such trigger.
    UnknownTrigger,
    /// The state store has no such run.
    UnknownRun,
    /// The idempotency key was already used with a different input.
    KeyConflict,
    /// The run's status does not allow the operation.
    WrongStatus,
    /// The wait could never return.
    Deadlock,
    /// The requesting attempt is no longer the current one, or is being cancelled.
    Fenced,
    /// A called run did not succeed.
    CallFailed,
    /// The state store is nearly full and accepts no new root runs.
    TableFull,
    /// The inbox has reached `max_items`.
    InboxFull,
    /// A server rejected the credentials or the operation.
    Denied,
    /// RabbitMQ allows no more queues or exchanges.
    QuotaExceeded,
    /// Redis is configured in a way that would lose runs.
    NotDurable,
    /// Stored data is corrupt, or was written by a newer release.
    Unreadable,
    /// A server did not respond in time. The operation may or may not have been applied.
    Unreachable,
    /// A retry could repeat or skip an effect, so it needs an explicit mode.
    RetryModeRequired,
}

impl Problem {
    /// Creates an error, truncating `message` to 4 KiB.
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        // A message may quote its input, and ends up in headers and logs.
        Self { code, message: limits::truncate_text(message.into()) }
    }

    /// The kind of problem.
    pub fn code(&self) -> Code {
        self.code
    }

    /// Whether the same request may succeed later.
    pub fn is_transient(&self) -> bool {
        matches!(self.code, Code::Unreachable | Code::TableFull)
    }

    /// Prefixes the message with `context`.
    pub fn with_context(self, context: impl std::fmt::Display) -> Self {
        Self::new(self.code, format!("{context}: {}", self.message))
    }
}

impl Code {
    /// Creates an error with this code and `message`.
    pub fn with_message(self, message: impl Into<String>) -> Problem {
        Problem::new(self, message)
    }
}

/// Formats a clause that lists the valid `names`, to append to an error about `given_name`.
/// `plural_noun` says what they name, such as "inboxes".
pub fn format_choices<'a>(
    plural_noun: &str,
    given_name: &str,
    names: impl Iterator<Item = &'a str>,
) -> String {
    const MAX_LISTED_NAMES: usize = 20;
    let mut names: Vec<_> = names.collect();
    names.sort_unstable();
    let quoted_names: Vec<_> =
        names.iter().take(MAX_LISTED_NAMES).map(|name| format!("`{name}`")).collect();
    let list = quoted_names.join(", ");
    match names.len() {
        0 => format!("; there are no {plural_noun} yet"),
        1..=MAX_LISTED_NAMES => format!("; the {plural_noun} are {list}"),
        name_count => format!(
            "; the {plural_noun} are {list} and {} more{}",
            name_count - MAX_LISTED_NAMES,
            format_suggestion(given_name, names)
        ),
    }
}

/// Formats a clause that suggests the candidate with the smallest Damerau-Levenshtein distance from
/// `given_name`. Returns an empty string if there are no `candidates`.
pub fn format_suggestion<'a>(
    given_name: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> String {
    let given_name: String =
        given_name.to_lowercase().chars().take(limits::MAX_NAME_BYTES).collect();
    candidates
        .into_iter()
        .min_by_key(|name| (strsim::damerau_levenshtein(&given_name, &name.to_lowercase()), *name))
        .map(|name| format!("; the nearest is `{name}`"))
        .unwrap_or_default()
}
