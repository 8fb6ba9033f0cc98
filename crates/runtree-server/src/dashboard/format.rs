//! Formats numbers, durations and JSON as plain text.

use std::fmt::Display;

use jiff::Timestamp;
use runtree::{Json, Run};

/// Formats a non-negative integer with thousands separators, such as `12,345`.
pub(super) fn format_number(number: impl Display) -> String {
    let digits = number.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// Formats `count` with the singular or plural of `noun`, such as `1 run` or `2 runs`.
pub(super) fn format_count(count: impl Display, noun: &str) -> String {
    let count = format_number(count);
    let plural_suffix = if count == "1" { "" } else { "s" };
    format!("{count} {noun}{plural_suffix}")
}

/// Formats a duration in one unit, chosen by its magnitude. A negative duration is `0 ms`.
pub(super) fn format_duration(seconds: f64) -> String {
    const MINUTE: f64 = 60.0;
    const HOUR: f64 = 60.0 * MINUTE;
    const DAY: f64 = 24.0 * HOUR;
    let seconds = seconds.max(0.0);
    if seconds < 1.0 {
        format!("{:.0} ms", seconds * 1e3)
    } else if seconds < 10.0 {
        format!("{seconds:.1} s")
    } else if seconds < 2.0 * MINUTE {
        format!("{seconds:.0} s")
    } else if seconds < 2.0 * HOUR {
        format!("{:.0} min", seconds / MINUTE)
    } else if seconds < 2.0 * DAY {
        format!("{:.0} h", seconds / HOUR)
    } else {
        format!("{:.0} days", seconds / DAY)
    }
}

pub(super) fn format_interval(start: Timestamp, end: Timestamp) -> String {
    format_duration(end.duration_since(start).as_secs_f64())
}

/// Formats the time from the start of `run` to its end, or to `now` if it has not ended. Returns
/// the empty string if it has not started.
pub(super) fn format_run_duration(run: &Run, now: Timestamp) -> String {
    match run.started_at {
        Some(started_at) => format_interval(started_at, run.ended_at.unwrap_or(now)),
        None => String::new(),
    }
}

/// Joins `values` with spaces, which is how a form field holds a list.
pub(super) fn join_with_spaces(values: impl IntoIterator<Item: ToString>) -> String {
    let texts: Vec<_> = values.into_iter().map(|value| value.to_string()).collect();
    texts.join(" ")
}

/// Returns at most `max_bytes` of `text`, followed by an ellipsis if it was longer.
pub(super) fn truncate_text(text: &str, max_bytes: usize) -> String {
    let end = text.floor_char_boundary(max_bytes);
    let ellipsis = if end < text.len() { "…" } else { "" };
    format!("{}{ellipsis}", &text[..end])
}

/// Indents `json` and truncates the result to `max_bytes`.
///
/// It transforms the text without parsing it, so numbers and the order of fields are preserved.
pub(super) fn pretty_print_json(json: &Json, max_bytes: usize) -> String {
    let mut output = String::new();
    let mut depth = 0;
    let mut is_in_string = false;
    let mut is_escaped = false;
    let mut characters = json.as_str().chars().peekable();
    while output.len() <= max_bytes
        && let Some(character) = characters.next()
    {
        if is_in_string {
            output.push(character);
            is_in_string = is_escaped || character != '"';
            is_escaped = !is_escaped && character == '\\';
            continue;
        }
        match character {
            '[' | '{' => {
                output.push(character);
                // An empty array or object stays on one line.
                if let Some(closing_bracket) = characters.next_if(|next| matches!(next, ']' | '}'))
                {
                    output.push(closing_bracket);
                } else {
                    depth += 1;
                    start_line(&mut output, depth);
                }
            }
            ']' | '}' => {
                depth -= 1;
                start_line(&mut output, depth);
                output.push(character);
            }
            ',' => {
                output.push(character);
                start_line(&mut output, depth);
            }
            ':' => output.push_str(": "),
            _ => {
                output.push(character);
                is_in_string = character == '"';
            }
        }
    }
    truncate_text(&output, max_bytes)
}

fn start_line(output: &mut String, depth: usize) {
    output.push('\n');
    output.push_str(&"  ".repeat(depth));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pretty_printing_changes_only_whitespace() {
        let json =
            r#"{"b":[1.50,[],{}],"a":"x\\\",[{:","c":18446744073709551615}"#.parse().unwrap();
        let output = pretty_print_json(&json, 1_000);
        assert_eq!(output.lines().count(), 9);
        assert_eq!(output.parse(), Ok(json));
    }
}
