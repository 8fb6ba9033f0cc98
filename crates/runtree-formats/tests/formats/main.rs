//! Tests of item files and calendars, in the variants that people and other programs produce.

mod builders;
mod calendars;
mod csv;
mod icalendar;
mod json;
mod workbooks;

use std::{io::Cursor, sync::mpsc};

use runtree_core::Json;
use runtree_formats::{OptionStyle, TableOptions, items::open_items};

/// Options as the command line gives them.
fn create_options(configure: impl FnOnce(&mut TableOptions)) -> TableOptions {
    let mut options = TableOptions::default();
    options.style = OptionStyle::Flag;
    configure(&mut options);
    options
}

/// The items with spaces between them, or else the error; and the notes.
fn read_file(
    bytes: impl AsRef<[u8]>,
    extension: Option<&str>,
    options: &TableOptions,
) -> (String, Vec<String>) {
    let (sender, notes) = mpsc::channel();
    let report = move |note| sender.send(note).unwrap();
    let items = open_items(Cursor::new(bytes.as_ref().to_vec()), extension, options, report);
    let text = match items.and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(items) => items.iter().map(Json::as_str).collect::<Vec<_>>().join(" "),
        Err(error) => format!("error: {error}"),
    };
    (text, notes.try_iter().collect())
}

fn read_items_with(bytes: impl AsRef<[u8]>, configure: impl FnOnce(&mut TableOptions)) -> String {
    read_file(bytes, None, &create_options(configure)).0
}

fn read_items(bytes: impl AsRef<[u8]>) -> String {
    read_items_with(bytes, |_| ())
}

#[track_caller]
fn assert_rejected(actual: &str, expected_parts: &[&str]) {
    let is_expected =
        actual.starts_with("error: ") && expected_parts.iter().all(|part| actual.contains(part));
    assert!(is_expected, "expected an error with {expected_parts:?}, got {actual:.500}");
}
