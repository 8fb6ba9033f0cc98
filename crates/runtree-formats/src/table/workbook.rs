//! Reads the worksheets of an .xlsx, .xls or .ods workbook into rows.

use std::{collections::HashMap, io::Cursor, panic::catch_unwind};

use calamine::{
    Data, DataRef, ExcelDateTime, Ods, Range, Reader, SheetType, SheetVisible, Sheets, Xls,
    XlsError, XlsOptions, Xlsx,
};
use runtree_core::{Problem, format_choices};

use super::{
    CellKind, Row,
    limits::{self, ArchiveKind, WorkbookLimits, WorkbookResult},
};
use crate::{Result, create_input_error};

const ZIP_SIGNATURE: &[u8] = b"PK\x03\x04";
const COMPOUND_FILE_SIGNATURE: &[u8] = b"\xd0\xcf\x11\xe0";
pub(crate) const SIGNATURE_LENGTH: usize = 4;

pub(crate) struct Worksheet {
    pub name: String,
    /// The rows that are not empty, from top to bottom.
    pub rows: Vec<Row>,
}

#[derive(Default)]
pub(crate) struct Workbook {
    pub sheets: Vec<Worksheet>,
    /// The names of the sheets that were not read because they are hidden.
    pub hidden_sheets: Vec<String>,
}

pub(crate) fn has_signature(bytes: &[u8]) -> bool {
    bytes.starts_with(ZIP_SIGNATURE) || bytes.starts_with(COMPOUND_FILE_SIGNATURE)
}

/// Reads the sheet `sheet_name`, or else every visible one.
pub(crate) fn read_workbook(
    bytes: &[u8],
    sheet_name: Option<&str>,
    limits: &WorkbookLimits,
) -> Result<Workbook> {
    // calamine panics on some damaged files.
    let result = catch_unwind(|| read_sheets(bytes, sheet_name, limits));
    let result = result.unwrap_or_else(|_| Err("it is malformed".into()));
    result.map_err(|error| match error.downcast::<Problem>() {
        Ok(error) => *error,
        Err(error) => create_input_error(format!(
            "the workbook is damaged, has a password, or is not .xlsx, .xls or .ods: {error}"
        )),
    })
}

fn read_sheets(
    bytes: &[u8],
    sheet_name: Option<&str>,
    limits: &WorkbookLimits,
) -> WorkbookResult<Workbook> {
    let file = Cursor::new(bytes);
    let mut archive_kind = None;
    let mut is_calculated = true;
    let mut source = if bytes.starts_with(ZIP_SIGNATURE) {
        match archive_kind.insert(limits::check_archive(bytes, limits)?) {
            ArchiveKind::Xlsx { .. } => Sheets::Xlsx(Xlsx::new(file)?),
            ArchiveKind::Ods { .. } => Sheets::Ods(Ods::new(file)?),
        }
    } else {
        is_calculated = limits::check_xls(bytes, limits)?;
        let mut options = XlsOptions::default();
        options.max_cells = limits.max_area as usize;
        match Xls::new_with_options(file, options) {
            Err(XlsError::CellLimitExceeded { .. }) => {
                return Err(limits.create_area_error().into());
            }
            result => Sheets::Xls(result?),
        }
    };

    let mut sheets: Vec<_> = source.sheets_metadata().iter().cloned().enumerate().collect();
    sheets.retain(|(_, sheet)| sheet.typ == SheetType::WorkSheet);
    if let Some(expected) = sheet_name {
        let normalize = |name: &str| name.trim().to_lowercase();
        let choices =
            format_choices("sheets", expected, sheets.iter().map(|(_, sheet)| &*sheet.name));
        sheets.retain(|(_, sheet)| normalize(&sheet.name) == normalize(expected));
        if sheets.is_empty() {
            return Err(create_input_error(format!("it has no sheet `{expected}`{choices}")).into());
        }
    }

    let mut workbook = Workbook::default();
    let mut builder =
        RowBuilder { limits, rows: Vec::new(), cell_count: 0, text_bytes: 0, last_position: None };
    for (index, sheet) in sheets {
        if sheet.visible != SheetVisible::Visible && sheet_name.is_none() {
            workbook.hidden_sheets.push(sheet.name);
            continue;
        }
        match (&mut source, &archive_kind) {
            (Sheets::Xlsx(xlsx), Some(ArchiveKind::Xlsx { recalculates_on_load })) => {
                read_xlsx_sheet(xlsx, &sheet.name, *recalculates_on_load, &mut builder)?;
            }
            (source, _) => {
                let range = source.worksheet_range(&sheet.name)?;
                let (top, left) = range.start().unwrap_or_default();
                let xls_positions = if is_calculated {
                    Vec::new()
                } else {
                    list_uncached_xls_formulas(&source.worksheet_formula(&sheet.name)?, &range)
                };
                let mut uncached = match &archive_kind {
                    Some(ArchiveKind::Ods { uncached_formulas }) => {
                        uncached_formulas.get(index).map_or(&[][..], Vec::as_slice)
                    }
                    _ => &xls_positions[..],
                };
                for (row, column, data) in range.used_cells() {
                    let position = (top + row as u32, left + column as u32);
                    // Merge the two sorted sequences, because the builder requires row-major order.
                    let earlier_count = uncached.partition_point(|other| *other < position);
                    builder.push_uncached_formulas(&uncached[..earlier_count])?;
                    uncached = &uncached[earlier_count..];
                    let (text, kind) = format_value(data);
                    builder.push_cell(position, &text, kind)?;
                }
                builder.push_uncached_formulas(uncached)?;
            }
        }
        workbook.sheets.push(Worksheet { name: sheet.name, rows: builder.take_rows() });
    }
    Ok(workbook)
}

/// The format has no way to omit a result, so a library that calculates nothing stores empty text
/// for every formula.
fn list_uncached_xls_formulas(formulas: &Range<String>, values: &Range<Data>) -> Vec<(u32, u32)> {
    let (top, left) = formulas.start().unwrap_or_default();
    let positions =
        formulas.used_cells().map(|(row, column, _)| (top + row as u32, left + column as u32));
    let positions: Vec<_> = positions.collect();
    let has_result = |position: &(u32, u32)| {
        values.get_value(*position).is_some_and(|value| !value.to_string().is_empty())
    };
    if positions.iter().any(has_result) { Vec::new() } else { positions }
}

/// Reads cell by cell, because one distant cell would make a range huge.
fn read_xlsx_sheet(
    xlsx: &mut Xlsx<Cursor<&[u8]>>,
    name: &str,
    recalculates_on_load: bool,
    builder: &mut RowBuilder,
) -> WorkbookResult<()> {
    let padded_widths = read_padded_widths(xlsx, name, builder.limits)?;
    let mut cells = xlsx.worksheet_cells_reader(name)?;
    while let Some(cell) = cells.next_cell_with_formula_metadata()? {
        // XlsxWriter stores 0 as each formula's result, and asks for a recalculation.
        let is_placeholder = recalculates_on_load && cell.value == DataRef::Float(0.0);
        match cell.value {
            ref value if cell.formula.is_some() && (*value == DataRef::Empty || is_placeholder) => {
                builder.push_uncached_formulas(&[cell.pos])?;
            }
            DataRef::SharedString(text) => builder.push_cell(cell.pos, text, CellKind::Text)?,
            value => {
                let (mut text, kind) = format_value(&value.into());
                if let Some(width) = padded_widths.get(&cell.pos)
                    && let Ok(number) = text.parse::<u64>()
                {
                    text = format!("{number:0width$}", width = *width);
                }
                builder.push_cell(cell.pos, &text, kind)?;
            }
        }
    }
    Ok(())
}

/// The cells whose number format is only zeros, such as `00000` for a postcode, with its length.
fn read_padded_widths(
    xlsx: &mut Xlsx<Cursor<&[u8]>>,
    name: &str,
    limits: &WorkbookLimits,
) -> WorkbookResult<HashMap<(u32, u32), usize>> {
    let mut cells = xlsx.worksheet_cells_reader(name)?;
    let get_width = |style: &calamine::Style| {
        let code = &style.number_format.as_ref()?.format_code;
        ((2..=32).contains(&code.len()) && code.bytes().all(|byte| byte == b'0'))
            .then_some(code.len())
    };
    let style_widths: Vec<_> = cells.styles().iter().map(get_width).collect();
    let mut widths = HashMap::new();
    if style_widths.iter().all(Option::is_none) {
        return Ok(widths);
    }
    while let Some((cell, style_id)) = cells.next_cell_with_style_id()? {
        if let (DataRef::Float(_), Some(Some(width))) =
            (cell.get_value(), style_widths.get(style_id))
        {
            widths.insert(cell.get_position(), *width);
            limits.check_cell_count(widths.len() as u64)?;
        }
    }
    Ok(widths)
}

/// Collects cells into rows, and enforces the limits over all sheets.
struct RowBuilder<'a> {
    limits: &'a WorkbookLimits,
    rows: Vec<Row>,
    cell_count: u64,
    text_bytes: u64,
    last_position: Option<(u32, u32)>,
}

impl RowBuilder<'_> {
    /// `position` is the zero-based row and column.
    fn push_cell(
        &mut self,
        position: (u32, u32),
        text: &str,
        kind: CellKind,
    ) -> WorkbookResult<()> {
        self.text_bytes += text.len() as u64;
        self.limits.check_text_bytes(self.text_bytes)?;
        if text.trim().is_empty() {
            return Ok(());
        }
        if self.last_position.replace(position) >= Some(position) {
            return Err("its cells are not in order".into());
        }
        self.cell_count += 1;
        self.limits.check_cell_count(self.cell_count)?;
        let number = u64::from(position.0) + 1;
        let previous_number = self.rows.last().map_or(0, |row| row.number);
        if number != previous_number {
            self.rows.push_mut(Row::new(number)).follows_empty_row = number > previous_number + 1;
        }
        let index = self.rows.len() - 1;
        self.rows[index].push_cell(position.1 as usize, text, kind);
        Ok(())
    }

    fn push_uncached_formulas(&mut self, positions: &[(u32, u32)]) -> WorkbookResult<()> {
        for position in positions {
            self.push_cell(*position, "=", CellKind::UncachedFormula)?;
        }
        Ok(())
    }

    fn take_rows(&mut self) -> Vec<Row> {
        self.last_position = None;
        std::mem::take(&mut self.rows)
    }
}

/// The text of a value, which does not depend on the workbook's locale or number formats.
fn format_value(data: &Data) -> (String, CellKind) {
    match data {
        Data::Empty => (String::new(), CellKind::Text),
        Data::String(text) => (text.clone(), CellKind::Text),
        Data::Bool(value) => (value.to_string().to_uppercase(), CellKind::Text),
        Data::Int(number) => (number.to_string(), CellKind::Number),
        Data::Float(number) => (format_number(*number), CellKind::Number),
        Data::DateTime(value) => format_serial_date(value),
        Data::DateTimeIso(text) if !text.contains('-') => (text.clone(), CellKind::Time),
        Data::DateTimeIso(text) => {
            let date = text.trim_end_matches('Z').strip_suffix("T00:00:00");
            (date.unwrap_or(text).into(), CellKind::Date)
        }
        Data::DurationIso(text) => match text.parse::<jiff::SignedDuration>() {
            Ok(duration) => (format_seconds(duration.as_secs_f64()), CellKind::Duration),
            Err(_) => (text.clone(), CellKind::Duration),
        },
        Data::Error(error) => (error.to_string(), CellKind::Error),
    }
}

/// Rounds a fraction to the 15 significant digits that spreadsheets show, so 0.1 + 0.2 is 0.3.
fn format_number(number: f64) -> String {
    if number.fract() == 0.0 {
        // Adding zero converts -0 to 0.
        return (number + 0.0).to_string();
    }
    format!("{number:.14e}").parse().unwrap_or(number).to_string()
}

fn format_serial_date(value: &ExcelDateTime) -> (String, CellKind) {
    let days = value.as_f64();
    if value.is_duration() || days < 0.0 {
        return (format_seconds(days * 86_400.0), CellKind::Duration);
    }
    if days < 1.0 {
        return (format_seconds(days * 86_400.0), CellKind::Time);
    }
    let (year, month, day, hour, minute, second, millisecond) = value.to_ymd_hms_milli();
    let date = format!("{year:04}-{month:02}-{day:02}");
    let seconds = f64::from(hour) * 3_600.0
        + f64::from(minute) * 60.0
        + f64::from(second)
        + f64::from(millisecond) / 1_000.0;
    let text = if seconds == 0.0 { date } else { format!("{date}T{}", format_seconds(seconds)) };
    (text, CellKind::Date)
}

/// As `HH:MM:SS`, with milliseconds unless they are zero.
fn format_seconds(seconds: f64) -> String {
    let sign = if seconds < 0.0 { "-" } else { "" };
    let milliseconds = (seconds.abs() * 1_000.0).round() as u64;
    let whole = milliseconds / 1_000;
    let clock = format!("{sign}{:02}:{:02}:{:02}", whole / 3_600, whole / 60 % 60, whole % 60);
    match milliseconds % 1_000 {
        0 => clock,
        fraction => format!("{clock}.{fraction:03}"),
    }
}
