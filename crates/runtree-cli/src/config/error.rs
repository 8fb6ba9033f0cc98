//! Errors in the configuration file. They never quote a line, since it may contain a password.

use std::{fmt::Display, ops::Range, path::Path};

use runtree::{Code, Problem};

pub(super) struct ConfigError {
    /// The byte range in the file to which the error refers.
    span: Range<usize>,
    message: String,
}

impl ConfigError {
    pub fn new(span: Range<usize>, message: impl Display) -> Self {
        Self { span, message: message.to_string() }
    }

    /// Converts an error from parsing `text`. Serde's "invalid type" message quotes the value, so
    /// it is replaced with one that names the key and the expected type.
    pub fn from_toml(text: &str, error: &toml::de::Error) -> Self {
        let span = error.span().unwrap_or_default();
        let message = error.message();
        if message.starts_with("invalid type")
            && let Some((_, expected_type)) = message.rsplit_once(", expected ")
        {
            let expected_type = match expected_type {
                "a sequence" => r#"a list, such as ["python3", "job.py"]"#,
                "a string" => r#"a string in quotes, such as "30s""#,
                "u32" | "u64" => "a non-negative integer",
                _ => expected_type,
            };
            let message = match find_key_before(text, span.start) {
                Some(key) => format!("`{key}` must be {expected_type}"),
                None => format!("the value must be {expected_type}"),
            };
            return Self { span, message };
        }
        Self::new(span, message)
    }

    /// Prefixes the message with `path` and the line number in `text`, the content of that file.
    pub fn into_runtree_error(self, path: &Path, text: &str) -> Problem {
        let preceding_bytes = text.bytes().take(self.span.start);
        let line_number = 1 + preceding_bytes.filter(|byte| *byte == b'\n').count();
        Code::InvalidSetting.with_message(format!(
            "{}, line {line_number}: {}",
            path.display(),
            self.message
        ))
    }
}

/// The key in `KEY = VALUE`, where `value_offset` is the byte offset of the value in `text`.
fn find_key_before(text: &str, value_offset: usize) -> Option<&str> {
    let preceding_text = text[..value_offset].trim_end().strip_suffix('=')?.trim_end();
    let is_separator = |character: char| !character.is_alphanumeric() && character != '_';
    preceding_text.rsplit(is_separator).next()
}
