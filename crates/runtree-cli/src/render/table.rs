//! Aligns rows of text in columns.

use console::{Alignment, measure_text_width, pad_str};

use crate::escape::escape_text;

/// The number of spaces between two columns.
const COLUMN_GAP: usize = 2;

/// Returns one line for `header` and one for each of `rows`, with escaped, left-aligned cells.
pub(crate) fn format_table<const COLUMN_COUNT: usize>(
    header: [&str; COLUMN_COUNT],
    rows: impl IntoIterator<Item = [String; COLUMN_COUNT]>,
) -> Vec<String> {
    let mut escaped_rows = vec![header.map(String::from)];
    for row in rows {
        escaped_rows.push(row.map(|cell| escape_text(&cell).into_owned()));
    }

    let mut column_widths = [0; COLUMN_COUNT];
    for row in &escaped_rows {
        for (width, cell) in column_widths.iter_mut().zip(row) {
            *width = measure_text_width(cell).max(*width);
        }
    }

    let mut lines = Vec::new();
    for row in &escaped_rows {
        let mut line = String::new();
        for (cell, width) in row.iter().zip(column_widths) {
            line.push_str(&pad_str(cell, width + COLUMN_GAP, Alignment::Left, None));
        }
        lines.push(line.trim_end().to_owned());
    }
    lines
}
