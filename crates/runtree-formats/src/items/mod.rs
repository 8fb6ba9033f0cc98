//! Reads a file of inputs: JSON Lines, a JSON list, CSV or a workbook.
//!
//! A row of a table becomes an object that is keyed by the column names, and whose values are text.

mod cells;
mod header;
mod json;
mod row_classifier;
mod table;
mod totals;

use std::io::{Cursor, Read};

use runtree_core::{Code, Json, Problem};

use crate::{
    Delimiter, Result, TableOptions, create_input_error, map_read_error,
    table::{
        WorkbookLimits,
        csv::{self, CsvReader},
        workbook::{self, Worksheet},
    },
    text::{self, Line, LineReader},
};

/// The limit for a file that must be held in memory.
pub const MAX_BUFFERED_BYTES: u64 = 1 << 30;
/// The lines from which the format and the delimiter are inferred.
const MAX_SAMPLE_LINE_COUNT: usize = 1_000;
const MAX_SAMPLE_BYTES: usize = 1 << 20;
const DOCUMENTATION_SHEET_NAMES: [&str; 8] =
    ["readme", "notes", "instructions", "info", "about", "cover", "help", "metadata"];
const WORKBOOK_LIMITS: WorkbookLimits = WorkbookLimits {
    max_file_bytes: 64 << 20,
    max_unpacked_bytes: 512 << 20,
    max_cell_count: 10_000_000,
    max_text_bytes: 256 << 20,
    max_area: 4_000_000,
};

/// The items of a file. The file is read lazily, and is valid only if no item is an error.
pub type Items = Box<dyn Iterator<Item = Result<Json>> + Send>;

/// Receives a note on each row that is skipped and, after a table's last item, a summary.
type Reporter = Box<dyn FnMut(String) + Send>;

/// The error for items that exceed [`MAX_BUFFERED_BYTES`].
pub fn create_size_error() -> Problem {
    Code::OverLimit
        .with_message(format!("it is larger than the limit of {} MiB", MAX_BUFFERED_BYTES >> 20))
}

/// Opens the items in `source`. `extension` is that of the file's name, in lower case.
///
/// `report` receives a note on each row that is skipped and, after a table's last item, its columns
/// and its row count.
pub fn open_items(
    mut source: impl Read + Send + 'static,
    extension: Option<&str>,
    options: &TableOptions,
    report: impl FnMut(String) + Send + 'static,
) -> Result<Items> {
    let mut report: Reporter = Box::new(report);
    let mut bytes = Vec::new();
    let signature_length = workbook::SIGNATURE_LENGTH as u64;
    source.by_ref().take(signature_length).read_to_end(&mut bytes).map_err(map_read_error)?;
    if workbook::has_signature(&bytes) {
        source
            .take(WORKBOOK_LIMITS.max_file_bytes)
            .read_to_end(&mut bytes)
            .map_err(map_read_error)?;
        WORKBOOK_LIMITS.check_file_bytes(bytes.len())?;
        let sheet = read_sheet(&bytes, options, &mut report)?;
        report(format!("reading sheet `{}`", sheet.name));
        return table::open_table(sheet.rows.into_iter().map(Ok), options, report);
    }
    if options.sheet.is_some() {
        let name = options.format_name("sheet");
        return Err(create_input_error(format!("{name} is set, but it is not a workbook")));
    }

    let mut lines =
        LineReader::new(text::decode(Cursor::new(bytes).chain(source), options), options);
    let sample = read_sample(&mut lines)?;
    let first_line = sample.iter().map(|line| line.text.trim()).find(|text| !text.is_empty());
    let first_line = first_line.unwrap_or_default().to_owned();
    let has_table_option = *options
        != TableOptions {
            encoding: options.encoding,
            style: options.style,
            ..TableOptions::default()
        };
    let is_json = match extension {
        _ if has_table_option => false,
        Some("csv" | "tsv") => false,
        Some("json" | "jsonl" | "ndjson") => true,
        _ => first_line.starts_with(['{', '[']) || first_line.parse::<Json>().is_ok(),
    };
    if is_json {
        let lines = sample.into_iter().map(Ok).chain(lines);
        return json::open_json(lines, &first_line, extension == Some("json"));
    }
    if has_table_option && matches!(extension, Some("json" | "jsonl" | "ndjson")) {
        let name = options.format_name("encoding");
        return Err(create_input_error(format!(
            "it is JSON, to which no option but {name} applies"
        )));
    }
    let delimiter = match options.delimiter.or_else(|| csv::parse_delimiter_line(sample.first()?)) {
        Some(delimiter) => delimiter,
        None if extension == Some("tsv") && sample.iter().any(|line| line.text.contains('\t')) => {
            Delimiter::TAB
        }
        None => csv::infer_delimiter(&sample, options)?,
    };
    table::open_table(
        CsvReader::new(sample.into_iter().map(Ok).chain(lines), delimiter),
        options,
        report,
    )
}

fn read_sample(lines: &mut impl Iterator<Item = Result<Line>>) -> Result<Vec<Line>> {
    let mut sample = Vec::new();
    let mut byte_count = 0;
    while sample.len() < MAX_SAMPLE_LINE_COUNT
        && byte_count < MAX_SAMPLE_BYTES
        && let Some(line) = lines.next().transpose()?
    {
        byte_count += line.text.len();
        sample.push(line);
    }
    Ok(sample)
}

/// The sheet that `options` names, or else the only visible one that has cells and is not
/// named like documentation.
fn read_sheet(bytes: &[u8], options: &TableOptions, report: &mut Reporter) -> Result<Worksheet> {
    let mut workbook = workbook::read_workbook(bytes, options.sheet.as_deref(), &WORKBOOK_LIMITS)?;
    if workbook.sheets.iter().any(|sheet| !sheet.rows.is_empty()) {
        workbook.sheets.retain(|sheet| !sheet.rows.is_empty());
    } else {
        workbook.sheets.truncate(1);
    }
    let is_documentation = |sheet: &Worksheet| {
        DOCUMENTATION_SHEET_NAMES
            .contains(&&*sheet.name.to_lowercase().replace([' ', '_', '-'], ""))
    };
    if workbook.sheets.iter().filter(|sheet| !is_documentation(sheet)).count() == 1 {
        for sheet in workbook.sheets.extract_if(.., |sheet| is_documentation(sheet)) {
            report(format!("skipped sheet `{}`, which is named like documentation", sheet.name));
        }
    }
    match <[Worksheet; 1]>::try_from(workbook.sheets) {
        Ok([sheet]) => Ok(sheet),
        Err(sheets) => {
            let names = sheets
                .iter()
                .map(|sheet| &*sheet.name)
                .chain(workbook.hidden_sheets.iter().map(String::as_str));
            Err(create_input_error(format!(
                "{} visible sheets have cells, so set {} to the one to read{}",
                sheets.len(),
                options.format_name("sheet"),
                runtree_core::format_choices("sheets", "", names)
            )))
        }
    }
}
