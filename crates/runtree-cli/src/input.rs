//! Reads arguments that hold JSON or name a file, such as `--input` and `--each`.

use std::{
    fs::File,
    io::{self, Read},
};

use runtree::{Code, Json, Problem};
use runtree_core::limits;

/// The path that means standard input.
const STDIN_PATH: &str = "-";

/// Twice the largest payload that any setting allows, which leaves room for whitespace.
const MAX_JSON_FILE_BYTES: u64 = 2 * limits::MAX_PAYLOAD_BYTES as u64;

const BYTE_ORDER_MARK: char = '\u{feff}';

/// Reads `argument`, which is JSON text, `@FILE` or `-`. Errors refer to it as `argument_name`.
pub(crate) fn read_json(argument_name: &str, argument: &str) -> Result<Json, Problem> {
    if argument == STDIN_PATH {
        return read_json_file(STDIN_PATH);
    }
    if let Some(path) = argument.strip_prefix('@') {
        return read_json_file(path);
    }
    argument.parse().map_err(|error: Problem| {
        let is_bare_word = argument.starts_with(char::is_alphabetic);
        let hint = if is_bare_word { r#" (a JSON string needs quotes: '"text"')"# } else { "" };
        error.code().with_message(format!("{argument_name}: {error}{hint}"))
    })
}

/// As [`read_json`], for an argument that may be absent.
pub(crate) fn read_optional_json(
    argument_name: &str,
    argument: Option<&str>,
) -> Result<Option<Json>, Problem> {
    argument.map(|argument| read_json(argument_name, argument)).transpose()
}

/// The name by which messages refer to `path`.
pub(crate) fn get_display_name(path: &str) -> &str {
    if path == STDIN_PATH { "standard input" } else { path }
}

/// Opens the file at `path`, or standard input for `-`.
pub(crate) fn open_reader(path: &str) -> Result<Box<dyn Read + Send>, Problem> {
    if path == STDIN_PATH {
        return Ok(Box::new(io::stdin()));
    }
    let file = File::open(path).map_err(|error| create_read_error(path, error))?;
    Ok(Box::new(file))
}

fn read_json_file(path: &str) -> Result<Json, Problem> {
    let mut reader = open_reader(path)?.take(MAX_JSON_FILE_BYTES + 1);
    let read_result = io::read_to_string(&mut reader);
    // The size is checked first, because truncation may have split a UTF-8 sequence.
    if reader.limit() == 0 {
        return Err(Code::OverLimit.with_message(format!(
            "{} is larger than the limit of {} MiB",
            get_display_name(path),
            MAX_JSON_FILE_BYTES >> 20
        )));
    }
    let text = read_result.map_err(|error| create_read_error(path, error))?;
    let text = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&text);
    text.parse().map_err(|error: Problem| error.with_context(get_display_name(path)))
}

fn create_read_error(path: &str, error: io::Error) -> Problem {
    Code::InvalidInput.with_message(format!("cannot read {}: {error}", get_display_name(path)))
}
