//! Finds a sheet's header row, and selects the columns from which dates are read.

use std::collections::BTreeSet;

use super::{
    CalendarOptions,
    cell_classifier::START_WORDS,
    sheets::{Cell, Cells, Sheet},
};
use crate::{Result, create_input_error, table::format_column};

/// The maximum number of columns that an error message lists.
const MAX_LISTED_COLUMN_COUNT: usize = 8;

/// A column of dates, or a pair of columns of date ranges. The indexes are zero-based.
#[derive(Clone, Copy)]
pub(super) struct DateColumn {
    pub start: u32,
    /// The column that has the last day of each range.
    pub end: Option<u32>,
}

/// The row that names the columns. A sheet without one has the default value.
#[derive(Clone, Copy, Default)]
pub(super) struct Header<'a> {
    pub row_index: Option<u32>,
    pub cells: Option<&'a Cells>,
}

impl<'a> Header<'a> {
    /// Searches the rows above the first date. The header is the first row that has a date heading
    /// in one of `dated_columns`, or else the last of the widest rows that have text there.
    pub fn find(sheet: &'a Sheet, dated_columns: &BTreeSet<u32>) -> Self {
        let mut fallback = Self::default();
        for (row_index, cells) in &sheet.rows {
            if cells.values().any(Cell::is_date) {
                break;
            }
            let header = Self { row_index: Some(*row_index), cells: Some(cells) };
            let iter_headings = || dated_columns.iter().filter_map(|column| cells.get(column));
            // A single cell of several words, such as `Holiday dates`, is a title.
            let is_heading = |cell: &Cell| {
                cell.is_date_heading() && (cells.len() > 1 || cell.split_words().len() == 1)
            };
            if iter_headings().any(is_heading) {
                return header;
            }
            let has_text = iter_headings().any(|cell| cell.get_date_error().is_none());
            let is_widest = fallback.cells.is_none_or(|widest| widest.len() <= cells.len());
            if has_text && is_widest {
                fallback = header;
            }
        }
        fallback
    }

    pub fn get_heading(self, column: u32) -> Option<&'a Cell> {
        self.cells?.get(&column)
    }

    /// Returns the columns whose heading satisfies `predicate`, from left to right.
    pub fn find_columns(self, predicate: impl Fn(&Cell) -> bool) -> Vec<u32> {
        let headings = self.cells.into_iter().flatten();
        headings.filter(|(_, heading)| predicate(heading)).map(|(column, _)| *column).collect()
    }

    fn get_lowercase_text(self, column: u32) -> Option<String> {
        self.get_heading(column).map(|heading| heading.text.to_lowercase())
    }

    /// Whether the headings show that the columns `start` and `end` hold date ranges.
    fn is_range(self, start: u32, end: u32) -> bool {
        match (self.get_heading(start), self.get_heading(end)) {
            (Some(start_heading), Some(end_heading)) if start != end => {
                end_heading.is_range_end_of(start_heading)
            }
            _ => false,
        }
    }
}

/// Selects the columns to read. `dated_columns` are those in which at least one cell is a date.
pub(super) fn select_date_columns(
    sheet: &Sheet,
    header: Header,
    dated_columns: BTreeSet<u32>,
    options: &CalendarOptions,
) -> Result<Vec<DateColumn>> {
    let candidates = Candidates::new(header, dated_columns);
    let option_name = options.table.format_name("date_column");
    let subject = match &sheet.name {
        Some(name) => format!("sheet `{name}`"),
        None => "the file".into(),
    };
    if let Some(option_value) = &options.date_column {
        let column = candidates.resolve_option(option_value).ok_or_else(|| {
            create_input_error(format!(
                "{option_name} is `{option_value}`, but {subject} has its dates in {}",
                candidates.format_list()
            ))
        })?;
        return Ok(vec![column]);
    }
    candidates.infer_date_columns().ok_or_else(|| {
        create_input_error(format!(
            "{subject} has dates in the columns {}; set {option_name} to the column to read, or to \
             the start and end columns of ranges, as in B,C",
            candidates.format_list()
        ))
    })
}

/// The columns that could hold the non-working days.
struct Candidates<'a> {
    header: Header<'a>,
    /// In ascending order.
    columns: Vec<u32>,
}

impl<'a> Candidates<'a> {
    /// Extends `columns` by each column whose heading pairs it with one of them, as the end of a
    /// range or as another year. If none of its cells is a valid date, reading it then reports an
    /// error, where ignoring it would drop days silently.
    fn new(header: Header<'a>, mut columns: BTreeSet<u32>) -> Self {
        let headings: Vec<_> =
            columns.iter().filter_map(|column| header.get_heading(*column)).collect();
        let has_year_heading = headings.iter().any(|heading| heading.contains_year());
        let start_headings: Vec<_> =
            headings.into_iter().filter(|heading| heading.has_any_word(&START_WORDS)).collect();
        columns.extend(header.find_columns(|heading| {
            start_headings.iter().any(|start_heading| heading.is_range_end_of(start_heading))
                || (has_year_heading && heading.contains_year() && heading.parse_number().is_some())
        }));
        Self { header, columns: columns.into_iter().collect() }
    }

    /// Finds the column whose heading, or else whose letter, is `name`. Case is ignored.
    fn find_column(&self, name: &str) -> Option<u32> {
        let name = name.trim().to_lowercase();
        let has_heading =
            |column: &&u32| self.header.get_lowercase_text(**column).as_ref() == Some(&name);
        let has_letter = |column: &&u32| format_column(**column as usize).to_lowercase() == name;
        let columns = &self.columns;
        columns.iter().find(has_heading).or_else(|| columns.iter().find(has_letter)).copied()
    }

    /// Resolves the value of `date_column`, which is one name or `START,END`. The whole value is
    /// tried first, because a heading may contain a comma.
    fn resolve_option(&self, value: &str) -> Option<DateColumn> {
        if let Some(start) = self.find_column(value) {
            let end = self.columns.iter().copied().find(|end| self.header.is_range(start, *end));
            return Some(DateColumn { start, end });
        }
        let (start_name, end_name) = value.split_once(',')?;
        let start = self.find_column(start_name)?;
        let end = self.find_column(end_name)?;
        Some(DateColumn { start, end: Some(end) })
    }

    /// Returns `None` if the headings do not show how several columns relate.
    fn infer_date_columns(&self) -> Option<Vec<DateColumn>> {
        if let [left, right] = self.columns[..] {
            for (start, end) in [(left, right), (right, left)] {
                if self.header.is_range(start, end) {
                    return Some(vec![DateColumn { start, end: Some(end) }]);
                }
            }
        }
        let columns = &self.columns;
        if columns.len() > 1 && !columns.iter().all(|column| self.is_parallel_list(*column)) {
            return None;
        }
        Some(columns.iter().map(|start| DateColumn { start: *start, end: None }).collect())
    }

    /// Whether `column` is one of several lists that are side by side: its heading has a year, or
    /// all candidates have the same heading and are not adjacent, as a range's columns would be.
    fn is_parallel_list(&self, column: u32) -> bool {
        let Some(heading) = self.header.get_heading(column) else { return false };
        let text = Some(heading.text.to_lowercase());
        heading.contains_year()
            || (!self.columns.contains(&(column + 1))
                && self.columns.iter().all(|other| self.header.get_lowercase_text(*other) == text))
    }

    /// Returns text such as `A ("Date") and B ("Observed")`.
    fn format_list(&self) -> String {
        let mut descriptions = Vec::new();
        for column in self.columns.iter().take(MAX_LISTED_COLUMN_COUNT) {
            let letter = format_column(*column as usize);
            descriptions.push(match self.header.get_heading(*column) {
                Some(heading) => format!("{letter} ({:?})", heading.text),
                None => letter,
            });
        }
        descriptions.join(" and ")
    }
}
