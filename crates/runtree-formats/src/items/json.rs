//! Reads JSON Lines, or one JSON list.

use runtree_core::{Json, Problem};
use serde_json::value::RawValue;

use super::{Items, MAX_BUFFERED_BYTES, create_size_error};
use crate::{Result, create_input_error, text::Line};

/// `first_line` is the first of `lines` that is not empty. A list on one line is one item of JSON
/// Lines, unless it is all of a file that `is_named_json`.
pub(super) fn open_json(
    lines: impl Iterator<Item = Result<Line>> + Send + 'static,
    first_line: &str,
    is_named_json: bool,
) -> Result<Items> {
    if first_line == "{" {
        return Err(create_input_error(
            "it begins with an object that spans several lines; write one input on each line, or \
             put the inputs in a JSON list",
        ));
    }
    let is_whole_value = || serde_json::from_str::<&RawValue>(first_line).is_ok();
    if !first_line.starts_with('[') || (!is_named_json && is_whole_value()) {
        return Ok(parse_lines(lines));
    }

    // The parser counts only line feeds.
    let mut text = String::new();
    for line in lines {
        text.push_str(line?.text.trim_end_matches(['\r', '\n']));
        text.push('\n');
        if text.len() as u64 > MAX_BUFFERED_BYTES {
            return Err(create_size_error());
        }
    }
    if text.trim() != first_line && is_whole_value() {
        let lines =
            text.lines().zip(1..).map(|(text, number)| Ok(Line { number, text: text.into() }));
        return Ok(parse_lines(lines.collect::<Vec<_>>().into_iter()));
    }
    Ok(Box::new(parse_list(text.trim_end())?.into_iter().map(Ok)))
}

fn parse_lines(lines: impl Iterator<Item = Result<Line>> + Send + 'static) -> Items {
    Box::new(lines.filter_map(|line| match line {
        Ok(line) if line.text.trim().is_empty() => None,
        Ok(line) => {
            Some(line.text.trim_end().parse().map_err(|error| add_line_number(error, line.number)))
        }
        Err(error) => Some(Err(error)),
    }))
}

fn parse_list(text: &str) -> Result<Vec<Json>> {
    let values: Vec<&RawValue> = serde_json::from_str(text).map_err(|error| {
        let message = error.to_string().replace(&format!("line {} ", error.line()), "");
        create_input_error(format!("line {}: malformed JSON: {message}", error.line()))
    })?;
    let parse_value = |value: &RawValue| {
        value.get().parse().map_err(|error: Problem| {
            let offset = value.get().as_ptr().addr() - text.as_ptr().addr();
            let number = text[..offset].matches('\n').count() as u64 + 1;
            // The position in the message is relative to the item.
            let message = error.to_string();
            let cause = message.split(" at line ").next().unwrap_or_default();
            error.code().with_message(format!("the item that begins on line {number}: {cause}"))
        })
    };
    values.into_iter().map(parse_value).collect()
}

/// `error` is about the text of one line, which the parser calls line 1.
fn add_line_number(error: Problem, number: u64) -> Problem {
    let message = error.to_string().replace("at line 1 ", "at ");
    error.code().with_message(format!("line {number}: {message}"))
}
