//! Extracts the rows of dates from among a sheet's titles, headings, row numbers and footnotes.

use std::{collections::BTreeSet, fmt};

use jiff::{Span, civil::Date};
use runtree_core::Problem;

use super::{
    CalendarOptions, DateOrder, DayRange,
    cell_classifier::{self, DURATION_WORDS, END_WORDS},
    columns::{self, DateColumn, Header},
    date_parser::{CellValue, DateCandidates, NO_CANDIDATES},
    sheets::{Cell, Cells, Sheet},
};
use crate::{Result, create_input_error};

/// The maximum distance, in rows, between a footnote and the empty row above it.
const MAX_FOOTER_ROW_COUNT: usize = 20;

/// A cell that is a valid date in at least one [`DateOrder`].
pub(super) struct DateCell {
    location: String,
    text: String,
    candidates: DateCandidates,
    /// Whether the workbook stores it as a date, and not as text.
    pub is_typed_date: bool,
}

impl DateCell {
    pub fn get_date(&self, order: DateOrder) -> Option<Date> {
        self.candidates[order as usize]
    }

    /// As `get_date`, with an error if the cell is not a date in `order`.
    pub fn resolve_date(&self, order: DateOrder) -> Result<Date> {
        self.get_date(order).ok_or_else(|| {
            create_input_error(format!("{self} is not a date if date_order is {}", order.as_str()))
        })
    }
}

impl fmt::Display for DateCell {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?} in {}", self.text, self.location)
    }
}

/// One day or one range of days, before the file's [`DateOrder`] is known.
pub(super) struct DateRow {
    pub start: DateCell,
    end: Option<DateCell>,
    /// Whether the range ends at the midnight that begins `end`, as Outlook's all-day events do.
    is_end_exclusive: bool,
    name: String,
    /// The order that the heading of the start column states.
    pub heading_order: Option<DateOrder>,
}

impl DateRow {
    pub fn iter_cells(&self) -> impl Iterator<Item = &DateCell> {
        std::iter::once(&self.start).chain(&self.end)
    }

    pub fn into_range(self, order: DateOrder) -> Result<DayRange> {
        let first = self.start.resolve_date(order)?;
        let mut last = self.end.as_ref().unwrap_or(&self.start).resolve_date(order)?;
        if self.is_end_exclusive && last > first {
            last = last.saturating_sub(Span::new().days(1));
        }
        Ok(DayRange { first, last, name: self.name, location: self.start.location })
    }
}

/// Returns the date rows of all `sheets`, and adds a note for each row that is skipped.
pub(super) fn extract_date_rows(
    mut sheets: Vec<Sheet>,
    options: &CalendarOptions,
    notes: &mut Vec<String>,
) -> Result<Vec<DateRow>> {
    for sheet in &mut sheets {
        remove_metadata_rows(sheet, notes);
    }
    let mut date_rows = Vec::new();
    for sheet in &sheets {
        let sheet_rows = read_sheet(sheet, options, notes)?;
        if sheets.len() > 1
            && !sheet_rows.is_empty()
            && let Some(name) = &sheet.name
        {
            notes.push(format!("sheet `{name}` has {} rows of dates", sheet_rows.len()));
        }
        date_rows.extend(sheet_rows);
    }
    if date_rows.is_empty() && !sheets.iter().any(is_empty_template) {
        return Err(create_input_error(
            "the file has no dates; put each in a cell of its own, such as 2027-12-25",
        ));
    }
    Ok(date_rows)
}

/// Removes rows such as `Last updated,2026-11-15`, whose date is not a non-working day.
fn remove_metadata_rows(sheet: &mut Sheet, notes: &mut Vec<String>) {
    let mut row_indexes = Vec::new();
    for (row_index, cells) in &sheet.rows {
        if cell_classifier::is_metadata_row(cells) {
            notes.extend(format_skip_note(sheet, *row_index));
            row_indexes.push(*row_index);
        }
    }
    for row_index in row_indexes {
        sheet.rows.remove(&row_index);
    }
}

/// Whether the last row of `sheet` is a header, as in a list that has not been filled in.
fn is_empty_template(sheet: &Sheet) -> bool {
    let Some((_, cells)) = sheet.rows.last_key_value() else { return false };
    cells.values().any(|cell| cell.is_date_heading() && cell.split_words().len() == 1)
}

/// Returns `None` if the row has no cells.
fn format_skip_note(sheet: &Sheet, row_index: u32) -> Option<String> {
    let (column, cell) = sheet.rows[&row_index].first_key_value()?;
    let location = sheet.format_location(row_index, *column);
    Some(format!("the row of {location} is skipped: {:?}", cell.text))
}

fn read_sheet(
    sheet: &Sheet,
    options: &CalendarOptions,
    notes: &mut Vec<String>,
) -> Result<Vec<DateRow>> {
    let mut dated_columns = BTreeSet::new();
    let mut last_date_row_index = None;
    for (row_index, column, cell) in sheet.iter_cells() {
        if cell.is_date() {
            dated_columns.insert(column);
            last_date_row_index = Some(row_index);
        }
    }
    let Some(last_date_row_index) = last_date_row_index else {
        check_no_malformed_dates(sheet)?;
        if !sheet.rows.is_empty()
            && let Some(name) = &sheet.name
        {
            notes.push(format!("sheet `{name}` has no dates"));
        }
        return Ok(Vec::new());
    };

    let header = Header::find(sheet, &dated_columns);
    let date_columns = columns::select_date_columns(sheet, header, dated_columns, options)?;
    // An end column or an explicit `date_column` determines the days, whatever the duration.
    let duration_columns = if date_columns[0].end.is_none() && options.date_column.is_none() {
        header.find_columns(|heading| heading.has_any_word(&DURATION_WORDS))
    } else {
        Vec::new()
    };
    let end_time_columns = header.find_columns(|heading| {
        heading.has_any_word(&END_WORDS) && heading.has_any_word(&["time"])
    });
    let reader = SheetReader {
        sheet,
        header,
        date_columns,
        duration_columns,
        end_time_columns,
        last_date_row_index,
    };
    reader.read_rows(notes)
}

fn check_no_malformed_dates(sheet: &Sheet) -> Result<()> {
    for (row_index, column, cell) in sheet.iter_cells() {
        if cell.get_date_error().is_some() {
            return Err(create_date_error(&sheet.format_location(row_index, column), cell));
        }
    }
    Ok(())
}

fn create_date_error(location: &str, cell: &Cell) -> Problem {
    let cause = cell.get_date_error().unwrap_or("write one such as 2027-12-25, or remove the row");
    create_input_error(format!("{location} has {:?}, which is not a date: {cause}", cell.text))
}

/// Reads the rows of a sheet that has at least one date.
struct SheetReader<'a> {
    sheet: &'a Sheet,
    header: Header<'a>,
    /// Not empty.
    date_columns: Vec<DateColumn>,
    /// The columns that state a number of days, which must not exceed 1.
    duration_columns: Vec<u32>,
    end_time_columns: Vec<u32>,
    last_date_row_index: u32,
}

impl SheetReader<'_> {
    fn read_rows(&self, notes: &mut Vec<String>) -> Result<Vec<DateRow>> {
        let mut date_rows = Vec::new();
        let mut has_read_data_row = false;
        for (&row_index, cells) in &self.sheet.rows {
            let is_above_data = match self.header.row_index {
                Some(header_index) => row_index <= header_index,
                None => !has_read_data_row,
            };
            // A malformed date counts, so that reading its row reports it.
            let has_date = self
                .iter_date_column_cells(cells)
                .any(|cell| cell.is_date() || cell.get_date_error().is_some());
            if has_date || !(is_above_data || self.is_annotation_row(row_index, cells)) {
                has_read_data_row = true;
                self.read_data_row(row_index, cells, &mut date_rows)?;
                continue;
            }
            let is_certain_header = self.header.row_index == Some(row_index)
                && self.iter_date_column_cells(cells).any(Cell::is_date_heading);
            if !is_certain_header {
                notes.extend(format_skip_note(self.sheet, row_index));
            }
        }
        Ok(date_rows)
    }

    fn iter_date_column_cells<'a>(&self, cells: &'a Cells) -> impl Iterator<Item = &'a Cell> {
        let columns = self.date_columns.iter().flat_map(|column| [Some(column.start), column.end]);
        columns.filter_map(|column| cells.get(&column?))
    }

    /// Whether a row without a date is certainly not a holiday whose date is missing.
    fn is_annotation_row(&self, row_index: u32, cells: &Cells) -> bool {
        let Some(first_cell) = cells.values().next() else { return false };
        if cells.values().any(|cell| cell.get_date_error().is_some()) {
            return false;
        }
        let is_single_cell = cells.len() == 1;
        // An empty row separates a footer from the last date.
        let is_in_footer = (self.last_date_row_index..row_index)
            .rev()
            .take(MAX_FOOTER_ROW_COUNT)
            .any(|index| !self.sheet.rows.contains_key(&index));

        let get_lowercase_text = |cell: &Cell| cell.text.to_lowercase();
        let is_repeated_header = self.header.cells.is_some_and(|headings| {
            headings.values().map(get_lowercase_text).eq(cells.values().map(get_lowercase_text))
        });
        let is_marked_note = first_cell.has_note_marker()
            && (is_single_cell || row_index > self.last_date_row_index);
        let is_time = |cell: &Cell| cell.value == CellValue::Time;
        let has_only_times_and_numbers = cells.values().any(is_time)
            && cells.values().all(|cell| is_time(cell) || cell.parse_number().is_some());
        let is_section_heading = is_single_cell && first_cell.is_section_heading();
        let is_sentence = is_single_cell && first_cell.split_words().len() > 2;
        let is_footnote = is_in_footer && (is_sentence || first_cell.has_label_prefix());

        is_repeated_header
            || is_marked_note
            || has_only_times_and_numbers
            || is_section_heading
            || is_footnote
    }

    /// Appends a `DateRow` for each date column in which `cells` has a date.
    fn read_data_row(
        &self,
        row_index: u32,
        cells: &Cells,
        date_rows: &mut Vec<DateRow>,
    ) -> Result<()> {
        self.check_duration(row_index, cells)?;
        let is_end_exclusive = self
            .end_time_columns
            .iter()
            .any(|column| cells.get(column).is_some_and(Cell::is_midnight));
        let name = join_text_cells(cells);

        let mut has_date = false;
        for column in &self.date_columns {
            let end = match column.end {
                Some(end_column) => self.read_date_cell(row_index, cells, end_column)?,
                None => None,
            };
            if let Some(start) = self.read_date_cell(row_index, cells, column.start)? {
                let heading = self.header.get_heading(column.start);
                date_rows.push(DateRow {
                    start,
                    end,
                    is_end_exclusive,
                    name: name.clone(),
                    heading_order: heading.and_then(Cell::parse_date_order),
                });
                has_date = true;
            }
        }

        // A row that was numbered in advance and not filled in has only its number.
        let has_only_numbers = cells
            .values()
            .all(|cell| cell.parse_number().is_some() && cell.get_date_error().is_none());
        if has_date || has_only_numbers {
            return Ok(());
        }
        let location = self.sheet.format_location(row_index, self.date_columns[0].start);
        let last_text_cell = cells.values().rfind(|cell| cell.parse_number().is_none());
        let text = last_text_cell.map_or("", |cell| &cell.text);
        Err(create_input_error(format!(
            "{location} has no date, but its row has {text:?}; enter the date, or remove the row"
        )))
    }

    /// Rejects a row that states a duration of several days and has no end date.
    fn check_duration(&self, row_index: u32, cells: &Cells) -> Result<()> {
        for column in &self.duration_columns {
            if let Some(day_count) = cells.get(column).and_then(Cell::parse_day_count)
                && day_count > 1
            {
                return Err(create_input_error(format!(
                    "{} states a duration of {day_count} days; give each day a row, or use the \
                     columns From and To",
                    self.sheet.format_location(row_index, *column)
                )));
            }
        }
        Ok(())
    }

    /// Returns `None` if the cell is empty. A weekday in an adjacent cell eliminates the candidate
    /// dates that fall on another weekday.
    fn read_date_cell(
        &self,
        row_index: u32,
        cells: &Cells,
        column: u32,
    ) -> Result<Option<DateCell>> {
        let Some(cell) = cells.get(&column) else { return Ok(None) };
        let location = self.sheet.format_location(row_index, column);
        let CellValue::Date(mut candidates) = cell.value else {
            return Err(create_date_error(&location, cell));
        };
        let get_weekday = |column: u32| match cells.get(&column)?.value {
            CellValue::Weekday(weekday) => Some(weekday),
            _ => None,
        };
        let weekday = get_weekday(column + 1).or_else(|| get_weekday(column.checked_sub(1)?));
        if let Some(weekday) = weekday {
            candidates = candidates.map(|date| date.filter(|date| date.weekday() == weekday));
            if candidates == NO_CANDIDATES {
                return Err(create_input_error(format!(
                    "{location} has {:?}, which is not a {weekday:?} as its row states",
                    cell.text
                )));
            }
        }
        let text = cell.text.clone();
        Ok(Some(DateCell { location, text, candidates, is_typed_date: cell.is_typed_date }))
    }
}

/// Joins the cells that are not dates, weekdays, times or numbers, to form a holiday's name.
fn join_text_cells(cells: &Cells) -> String {
    let is_text = |cell: &&Cell| cell.value == CellValue::Other && cell.parse_number().is_none();
    let texts: Vec<_> = cells.values().filter(is_text).map(|cell| cell.text.as_str()).collect();
    texts.join(", ")
}
