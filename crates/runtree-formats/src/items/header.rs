//! Finds the row that names the columns, among the first rows of a table.

use std::collections::{HashMap, HashSet};

use runtree_core::{Code, Problem};

use crate::{
    Result, TableOptions, create_input_error,
    table::{Cell, Row},
};

/// How many rows a title may have, if it is as wide as the header.
const MAX_TITLE_ROW_COUNT: usize = 10;
/// One of these near the top of a list is more likely its header than an item.
const COMMON_COLUMN_NAMES: [&str; 12] = [
    "name", "names", "id", "email", "e-mail", "address", "url", "customer", "user", "username",
    "code", "item",
];

pub(super) struct Header {
    /// The zero-based index and the name of each column that is read, from left to right.
    pub columns: Vec<(usize, String)>,
    /// `None` if the names come from `TableOptions::columns`.
    pub row: Option<Row>,
    /// The columns that `TableOptions::columns` names, including those that an empty name drops.
    pub stated_column_count: usize,
}

impl Header {
    pub fn from_names(names: &[String], options: &TableOptions) -> Result<Self> {
        let names_in_use = names.iter().map(|name| name.trim().to_owned()).enumerate();
        let columns: Vec<_> = names_in_use.filter(|(_, name)| !name.is_empty()).collect();
        let cause = if options.header_row.is_some() {
            format!("cannot be set together with {}", options.format_name("header_row"))
        } else if columns.is_empty() {
            "must name at least one column".into()
        } else if let Some(name) = find_duplicate_name(&columns) {
            format!("has `{name}` twice")
        } else {
            return Ok(Self { columns, row: None, stated_column_count: names.len() });
        };
        Err(Code::InvalidSetting
            .with_message(format!("{} {cause}", options.format_name("columns"))))
    }

    /// `first_item` is the row below it.
    pub fn from_row(row: Row, first_item: Option<&Row>, options: &TableOptions) -> Result<Self> {
        let mut columns: Vec<_> =
            row.iter_cells().map(|cell| (cell.column, cell.text.to_owned())).collect();
        if first_item.is_some_and(|item| lacks_index_name(&row, item)) {
            columns.insert(0, (0, "index".into()));
        }
        if let Some(name) = find_duplicate_name(&columns) {
            return Err(create_input_error(format!(
                "{}: the header has the column `{name}` twice; rename one, or set {} if another row \
                 is the header",
                row.format_location(),
                options.format_name("header_row")
            )));
        }
        Ok(Self { columns, row: Some(row), stated_column_count: 0 })
    }
}

/// Whether `header` has an empty first cell above a value of `item`, as pandas and R write it.
fn lacks_index_name(header: &Row, item: &Row) -> bool {
    header.iter_cells().next().is_some_and(|cell| cell.column == 1) && item.find_cell(0).is_some()
}

fn has_common_name(row: &Row) -> bool {
    row.iter_cells().any(|cell| COMMON_COLUMN_NAMES.contains(&&*cell.text.to_lowercase()))
}

fn find_duplicate_name(columns: &[(usize, String)]) -> Option<&str> {
    let mut names = HashSet::new();
    columns.iter().map(|(_, name)| name.as_str()).find(|name| !names.insert(*name))
}

/// The mode of the cell counts of `rows`. A tie goes to the largest count.
pub(super) fn find_usual_cell_count(rows: &[Row]) -> usize {
    let mut counts: Vec<_> = rows.iter().map(Row::count_cells).collect();
    counts.sort_unstable();
    counts
        .chunk_by(|left, right| left == right)
        .max_by_key(|group| group.len())
        .map_or(0, |group| group[0])
}

/// The columns in which most cells of `rows` are typed values.
pub(super) fn find_typed_columns(rows: &[Row]) -> HashSet<usize> {
    let mut balances: HashMap<usize, i32> = HashMap::new();
    for cell in rows.iter().flat_map(Row::iter_cells).filter(|cell| !cell.is_placeholder()) {
        *balances.entry(cell.column).or_default() += if cell.is_typed_value() { 1 } else { -1 };
    }
    balances.into_iter().filter(|(_, balance)| *balance > 0).map(|(column, _)| column).collect()
}

/// Whether `row` has only words, and has them in one of `typed_columns`, as a header would.
pub(super) fn has_names_in(row: &Row, typed_columns: &HashSet<usize>) -> bool {
    !row.has_typed_value()
        && row
            .iter_cells()
            .any(|cell| !cell.is_placeholder() && typed_columns.contains(&cell.column))
}

/// Whether the types of the values below `rows[index]` show that it is a header.
fn is_confirmed_header(rows: &[Row], index: usize) -> bool {
    has_names_in(&rows[index], &find_typed_columns(&rows[index + 1..]))
}

/// Whether it is a line of an export's details, such as `# Exported: today` or `Account:,Main`.
fn is_metadata(row: &Row) -> bool {
    let label = row.get_label();
    match row.count_cells() {
        1 => row.is_decoration() || (row.has_note_marker() && label.contains(':')),
        2 => label.ends_with(':') && row.iter_cells().any(|cell| !cell.text.ends_with(':')),
        _ => false,
    }
}

/// The index of the header in `rows`, which are the first rows of a table and at least one.
pub(super) fn find_header_index(rows: &[Row], options: &TableOptions) -> Result<usize> {
    let start = rows.iter().position(|row| !is_metadata(row)).unwrap_or(0);
    let rows = &rows[start..];
    let usual_cell_count = find_usual_cell_count(rows);
    let max_cell_count = rows.iter().map(Row::count_cells).max().unwrap_or(0);
    let min_cell_count = usual_cell_count.max(max_cell_count.min(2));
    let mut index = rows.iter().position(|row| row.count_cells() >= min_cell_count).unwrap_or(0);
    if index == 0 && usual_cell_count == 1 {
        index = find_list_header_index(rows, options)?;
    } else if let Some(other_index) = find_alternative_header_index(rows, index) {
        return Err(create_ambiguity_error(&rows[index], &rows[other_index], options));
    } else if index > 0
        && lacks_index_name(&rows[index - 1], &rows[index])
        && rows[index - 1].count_cells() + 1 >= rows[index].count_cells()
        && !has_common_name(&rows[index])
        && !is_confirmed_header(rows, index)
    {
        index -= 1;
    }

    if let Some(cell) = find_data_cell(rows, index) {
        let row = &rows[index];
        return Err(create_input_error(format!(
            "{}: {:?} looks like data, not a column name; name the columns with {}, or set {} if \
             this is the header",
            row.format_location(),
            cell.text,
            options.format_name("columns"),
            options.format_setting("header_row", row.number)
        )));
    }
    let header = &rows[index];
    // A short line with no delimiter could be the header of one column, whose values contain one.
    let is_title = |row: &Row| {
        row.count_cells() == 1 && (row.field_count == header.field_count || has_common_name(header))
    };
    let is_certain = index == 0
        || header.follows_empty_row
        || is_confirmed_header(rows, index)
        || (usual_cell_count > 1 && rows[..index].iter().all(is_title));
    if !is_certain {
        return Err(create_ambiguity_error(&rows[index - 1], header, options));
    }
    Ok(start + index)
}

/// Finds a later row, below an empty one, that could be the header in place of `rows[index]`.
fn find_alternative_header_index(rows: &[Row], index: usize) -> Option<usize> {
    (index + 1..count_top_text_rows(rows)).find(|&other_index| {
        let other_row = &rows[other_index];
        let is_plausible_header = !has_common_name(&rows[index])
            && (has_common_name(other_row) || other_index == index + 1)
            && !is_double_spaced(rows, other_index);
        other_row.follows_empty_row
            && (is_plausible_header || is_confirmed_header(rows, other_index))
    })
}

/// Whether no row directly follows `rows[index]`.
fn is_double_spaced(rows: &[Row], index: usize) -> bool {
    rows.get(index + 1).is_none_or(|next| next.follows_empty_row)
}

/// How many rows at the top have no typed value, and so could be titles or the header.
fn count_top_text_rows(rows: &[Row]) -> usize {
    rows.iter().take(MAX_TITLE_ROW_COUNT).take_while(|row| !row.has_typed_value()).count()
}

/// In a list of one column, a title has as many cells as the header.
fn find_list_header_index(rows: &[Row], options: &TableOptions) -> Result<usize> {
    if has_common_name(&rows[0]) {
        return Ok(0);
    }
    for (index, row) in rows.iter().enumerate().take(count_top_text_rows(rows)).skip(1) {
        let is_header = has_common_name(row) || is_confirmed_header(rows, index);
        if row.follows_empty_row && is_header {
            return Ok(index);
        }
        let is_title = rows[0].get_label().split_whitespace().count() >= 3;
        let is_below_title = index == 1 || is_title;
        let last_word = row.get_label().rsplit(' ').next().unwrap_or_default().to_lowercase();
        let has_long_name = index == 1 && is_title && COMMON_COLUMN_NAMES.contains(&&*last_word);
        if has_common_name(row)
            || has_long_name
            || (row.follows_empty_row && is_below_title && !is_double_spaced(rows, index))
        {
            return Err(create_ambiguity_error(&rows[0], row, options));
        }
    }
    Ok(0)
}

/// A cell of `rows[index]` that is a typed value, or that resembles the values below it.
fn find_data_cell(rows: &[Row], index: usize) -> Option<Cell<'_>> {
    let header = &rows[index];
    let rows_below = || rows[index + 1..].iter().filter(|row| !row.has_same_cells(header));
    header.iter_cells().find(|cell| {
        let mut cells_below = rows_below().filter_map(|row| row.find_cell(cell.column)).peekable();
        cell.is_typed_value()
            || cells_below.peek().is_some_and(|below| cell.has_same_pattern(below))
            || cells_below.any(|below| below.text == cell.text)
    })
}

fn create_ambiguity_error(upper: &Row, lower: &Row, options: &TableOptions) -> Problem {
    create_input_error(format!(
        "{} or {} could be the header; set {} or {}",
        upper.format_location(),
        lower.format_location(),
        options.format_setting("header_row", upper.number),
        options.format_setting("header_row", lower.number)
    ))
}
