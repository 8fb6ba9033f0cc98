//! Gets a calendar's cells from the table reader, and parses the date in each.

use std::collections::BTreeMap;

use jiff::civil::{Date, date};
use runtree_core::Code;

use super::{
    MAX_FILE_BYTES,
    date_parser::{self, CellValue},
};
use crate::{
    Delimiter, Result, TableOptions, create_input_error,
    table::{
        self, CellKind, Row, UNCACHED_FORMULA, WorkbookLimits,
        csv::{CsvReader, parse_delimiter_line},
        workbook,
    },
    text::Line,
};

pub(super) const LIMITS: WorkbookLimits = WorkbookLimits {
    max_file_bytes: MAX_FILE_BYTES as u64,
    max_unpacked_bytes: 16 << 20,
    max_cell_count: 200_000,
    max_text_bytes: 16 << 20,
    max_area: 1_000_000,
};
/// Bounds the work of comparing the headings of columns in pairs.
const MAX_ROW_CELL_COUNT: usize = 256;
/// Longer text is truncated, which bounds the parsing time and the length of messages.
const MAX_CELL_CHARS: usize = 200;
/// Day 1 of a spreadsheet's serial dates.
const SERIAL_EPOCH: Date = date(1900, 1, 1);
/// An earlier typed date is a small number, such as a row number, in a date format.
const MIN_TYPED_YEAR: i16 = 1910;

pub(super) struct Cell {
    pub text: String,
    pub value: CellValue,
    /// Whether the workbook stores it as a date, and not as text.
    pub is_typed_date: bool,
}

/// The cells of a row that are not empty, by zero-based column index.
pub(super) type Cells = BTreeMap<u32, Cell>;

#[derive(Default)]
pub(super) struct Sheet {
    /// `None` for a CSV file.
    pub name: Option<String>,
    /// The rows that are not empty, by zero-based row index.
    pub rows: BTreeMap<u32, Cells>,
}

impl Cell {
    fn from_text(text: &str) -> Self {
        let text: String = text.chars().take(MAX_CELL_CHARS).collect();
        Self { value: date_parser::parse_cell_value(&text), text, is_typed_date: false }
    }

    fn from_table(cell: table::Cell) -> Self {
        let create_cell =
            |text: &str, value| Self { text: text.into(), value, is_typed_date: false };
        match cell.kind {
            CellKind::Time if cell.text == "00:00:00" => create_cell(cell.text, CellValue::Time),
            CellKind::Time => create_cell("a time of day", CellValue::Time),
            CellKind::Duration => create_cell("a duration", CellValue::Time),
            CellKind::UncachedFormula => {
                create_cell(cell.text, CellValue::InvalidDate(UNCACHED_FORMULA))
            }
            CellKind::Number if cell.text.contains('.') => create_cell(cell.text, CellValue::Other),
            CellKind::Date => {
                match cell.text.get(..10).and_then(|text| text.parse::<Date>().ok()) {
                    Some(day) if day.year() >= MIN_TYPED_YEAR => {
                        Self { is_typed_date: true, ..Self::from_text(&day.to_string()) }
                    }
                    Some(day) => create_cell(
                        &((day - SERIAL_EPOCH).get_days() + 1).to_string(),
                        CellValue::Other,
                    ),
                    None => create_cell(cell.text, CellValue::Other),
                }
            }
            CellKind::Text | CellKind::Number | CellKind::Error => Self::from_text(cell.text),
        }
    }
}

impl Sheet {
    /// Iterates over the row index, the column index and the cell, in row-major order.
    pub fn iter_cells(&self) -> impl Iterator<Item = (u32, u32, &Cell)> {
        self.rows.iter().flat_map(|(row_index, cells)| {
            cells.iter().map(move |(column, cell)| (*row_index, *column, cell))
        })
    }

    /// Returns text such as `cell B4`, followed by the sheet's name if it has one.
    pub fn format_location(&self, row_index: u32, column: u32) -> String {
        let reference = table::format_cell_reference(u64::from(row_index) + 1, column as usize);
        match &self.name {
            Some(name) => format!("{reference} of sheet `{name}`"),
            None => reference,
        }
    }

    fn add_row(&mut self, row: &Row) -> Result<()> {
        if row.count_cells() > MAX_ROW_CELL_COUNT {
            let location = row.format_location();
            return Err(Code::OverLimit.with_message(format!(
                "{location} exceeds the limit of {MAX_ROW_CELL_COUNT} filled cells"
            )));
        }
        let cells = row.iter_cells().map(|cell| (cell.column as u32, Cell::from_table(cell)));
        self.rows.insert((row.number - 1) as u32, cells.collect());
        Ok(())
    }
}

pub(super) fn read_workbook(
    bytes: &[u8],
    options: &TableOptions,
    notes: &mut Vec<String>,
) -> Result<Vec<Sheet>> {
    let workbook = workbook::read_workbook(bytes, options.sheet.as_deref(), &LIMITS)?;
    for name in &workbook.hidden_sheets {
        notes.push(format!("sheet `{name}` is hidden, and is skipped"));
    }
    let mut sheets = Vec::new();
    for worksheet in workbook.sheets {
        let sheet = sheets.push_mut(Sheet { name: Some(worksheet.name), ..Sheet::default() });
        for row in table::skip_rows(worksheet.rows.into_iter().map(Ok), options) {
            sheet.add_row(&row?)?;
        }
    }
    Ok(sheets)
}

/// Ranks the results of parsing with different delimiters. The fields are compared in order.
#[derive(Default, PartialEq, PartialOrd)]
struct DelimiterScore {
    date_row_count: usize,
    /// An error wins a tie, so that another delimiter cannot hide it.
    is_error: bool,
    cell_count: u64,
}

/// Unless it is stated, the delimiter is the one with which most rows have a date. That may be
/// none, because a date such as `January 2, 2027` contains a comma.
pub(super) fn read_csv(lines: &[Line], options: &TableOptions) -> Result<Sheet> {
    let delimiters = match options.delimiter.or_else(|| parse_delimiter_line(lines.first()?)) {
        Some(delimiter) => vec![delimiter],
        None => Delimiter::CANDIDATES.into_iter().chain([Delimiter::NONE]).collect(),
    };
    let mut best_score = DelimiterScore::default();
    let mut best_result = Ok(Sheet::default());
    for delimiter in delimiters {
        let mut sheet = Sheet::default();
        let mut cell_count = 0;
        let rows = CsvReader::new(lines.iter().cloned().map(Ok), delimiter);
        let result = table::skip_rows(rows, options).try_for_each(|row| {
            let row = row?;
            cell_count += row.count_cells() as u64;
            LIMITS.check_cell_count(cell_count)?;
            sheet.add_row(&row)?;
            check_joined_rows(&row, delimiter)
        });
        let date_row_count =
            sheet.rows.values().filter(|cells| cells.values().any(Cell::is_date)).count();
        let score = DelimiterScore { date_row_count, is_error: result.is_err(), cell_count };
        if score > best_score {
            best_score = score;
            best_result = result.map(|()| sheet);
        }
    }
    best_result
}

/// Rejects a quoted cell that contains later rows, as two stray quotes produce.
fn check_joined_rows(row: &Row, delimiter: Delimiter) -> Result<()> {
    let later_lines = row.iter_cells().flat_map(|cell| cell.text.split(['\r', '\n']).skip(1));
    let mut fields = later_lines.flat_map(|line| line.split(char::from(delimiter.0)));
    if fields.any(|field| matches!(date_parser::parse_cell_value(field), CellValue::Date(_))) {
        return Err(create_input_error(format!(
            "line {}: a cell opens a quote that includes later dates; close it",
            row.number
        )));
    }
    Ok(())
}
