//! The documented limits, and the functions that enforce them.

use super::{Code, HOUR_MS, Millis, Problem};

pub const MAX_NAME_BYTES: usize = 128;
pub const MAX_KEY_BYTES: usize = 512;
/// The maximum depth of nested JSON arrays and objects.
pub const MAX_NESTING_DEPTH: usize = 100;
/// [`MAX_NESTING_DEPTH`], plus the levels that a flow wraps around an item.
pub const MAX_ENVELOPE_NESTING_DEPTH: usize = MAX_NESTING_DEPTH + 4;
pub const MAX_TREE_DEPTH: u32 = 1_000;
/// The default of the `max_payload` setting, which limits each input and output.
pub const DEFAULT_MAX_PAYLOAD_BYTES: usize = 1 << 20;
/// The highest value that `max_payload` accepts.
pub const MAX_PAYLOAD_BYTES: usize = 8 << 20;
/// The size at which a log line or an error message is truncated.
pub const MAX_TEXT_BYTES: usize = 4 << 10;
/// The total size of a run's parameters, which are rewritten whole at each change.
pub const MAX_PARAMS_BYTES: usize = 256 << 10;
/// The size of a flow run's options, which are rewritten with each change to its record.
pub const MAX_OPTIONS_BYTES: usize = 16 << 10;
/// The number of publishers that may be waiting for a reply from one run.
pub const MAX_REPLY_RECIPIENTS: usize = 100;
/// The minimum time for which an idempotency key is retained after its first use.
pub const IDEMPOTENCY_KEY_TTL_MS: Millis = 24 * HOUR_MS;
/// The number of steps, sleeps and consumed signals of one run.
pub const MAX_RECORDED_OPERATIONS: usize = 10_000;
/// Their total size, which every attempt loads.
pub const MAX_RECORDED_BYTES: usize = 64 << 20;
pub const MAX_UNCONSUMED_SIGNALS: usize = 1_000;
/// How long the signals for a key are kept if no run has that key yet.
pub const EARLY_SIGNAL_TTL_MS: Millis = 24 * HOUR_MS;

/// Validates the name of an activity, an inbox, a trigger or a signal.
pub fn validate_name(name: &str) -> Result<(), Problem> {
    if name.len() > MAX_NAME_BYTES {
        return Err(build_too_long_error("the name", name.len(), MAX_NAME_BYTES));
    }
    let violation = if name.trim().is_empty() {
        "is blank"
    } else if name.trim() != name {
        "begins or ends with whitespace"
    } else if name.contains(char::is_control) {
        "contains a control character"
    } else if name.ends_with('/') || name.contains("//") {
        "has an empty segment between or after its slashes"
    } else {
        return Ok(());
    };
    Err(Code::InvalidInput.with_message(format!("the name {name:?} {violation}")))
}

/// Validates an idempotency key or a parameter key.
pub fn validate_key(key: &str) -> Result<(), Problem> {
    match key.len() {
        0 => Err(Code::InvalidInput.with_message("the key is empty")),
        1..=MAX_KEY_BYTES => Ok(()),
        size_bytes => Err(build_too_long_error("the key", size_bytes, MAX_KEY_BYTES)),
    }
}

/// Returns the idempotency key of the input at the zero-based `index`: `key/N`, counting from 1, if
/// `is_batch`, and otherwise `key`.
pub fn format_indexed_key(key: &str, index: usize, is_batch: bool) -> String {
    if is_batch { format!("{key}/{}", index + 1) } else { key.into() }
}

/// Fails if `size_bytes` exceeds `max_bytes`. `subject` names the payload in the error.
pub fn validate_payload_size(
    subject: &str,
    size_bytes: usize,
    max_bytes: usize,
) -> Result<(), Problem> {
    if size_bytes > max_bytes {
        return Err(build_payload_size_error(subject, max_bytes));
    }
    Ok(())
}

pub fn build_payload_size_error(subject: &str, max_bytes: usize) -> Problem {
    Code::OverLimit.with_message(format!(
        "{subject} is larger than the limit of {max_bytes} bytes; pass a reference to the data, or \
         raise max_payload (to 8 MiB at most)"
    ))
}

pub fn build_nesting_error() -> Problem {
    Code::OverLimit.with_message(format!(
        "the value is nested deeper than the limit of {MAX_NESTING_DEPTH} levels"
    ))
}

fn build_too_long_error(subject: &str, size_bytes: usize, max_bytes: usize) -> Problem {
    Code::OverLimit
        .with_message(format!("{subject} has {size_bytes} bytes; the limit is {max_bytes}"))
}

/// Truncates `text` to [`MAX_TEXT_BYTES`], appending an ellipsis if it was longer.
pub fn truncate_text(mut text: String) -> String {
    if text.len() > MAX_TEXT_BYTES {
        text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
        text.push('…');
    }
    text
}
