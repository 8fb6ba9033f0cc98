//! Reads a trigger's non-working days from a workbook (.xlsx, .xls, .ods), a CSV file or an
//! iCalendar file.
//!
//! Every visible sheet is read. Each skipped row or event is reported in [`Calendar::notes`], and
//! ambiguous content is rejected with an error that names its cell.

mod cell_classifier;
mod columns;
mod date_order;
mod date_parser;
mod date_rows;
mod ical;
mod options;
mod sheets;
mod template;

use std::{collections::BTreeMap, fs::File, io::Read, path::Path};

use jiff::{Span, civil::Date};
use runtree_core::{Code, Trigger};
use serde::Serialize;

pub use self::{
    options::{CalendarOptions, DateOrder},
    template::build_template,
};
pub use crate::{Delimiter, Encoding, OptionStyle, TableOptions};
use crate::{
    Result, create_input_error, map_read_error,
    table::workbook,
    text::{self, Line, LineReader},
};

/// The maximum size of a calendar file, which is held in memory while it is read.
pub const MAX_FILE_BYTES: usize = 2 << 20;
/// The maximum length of one date range: a leap year. A longer range suggests a mistyped year.
const MAX_RANGE_DAYS: usize = 366;

/// The contents of a calendar file.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Calendar {
    /// The non-working days, sorted by date and without duplicates.
    pub days: Vec<Holiday>,
    /// Messages for the user: what was skipped, and what determined the [`DateOrder`].
    pub notes: Vec<String>,
}

/// A non-working day.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Holiday {
    /// The calendar date.
    pub date: Date,
    /// The text cells of its row, or the summary of its event.
    pub name: String,
    /// Its location in the file, such as `cell B4`.
    #[serde(rename = "place")]
    pub location: String,
}

/// Consecutive non-working days from one row or event. Both bounds are inclusive.
struct DayRange {
    first: Date,
    last: Date,
    name: String,
    location: String,
}

impl DayRange {
    fn list_dates(&self) -> Result<Vec<Date>> {
        let Self { first, last, location, .. } = self;
        if first > last {
            return Err(create_input_error(format!(
                "{location}: the range from {first} to {last} ends before it begins"
            )));
        }
        let dates = first.series(Span::new().days(1)).take_while(|date| date <= last);
        let dates: Vec<_> = dates.take(MAX_RANGE_DAYS + 1).collect();
        if dates.len() > MAX_RANGE_DAYS {
            return Err(create_input_error(format!(
                "{location}: the range from {first} to {last} exceeds the limit of \
                 {MAX_RANGE_DAYS} days"
            )));
        }
        Ok(dates)
    }
}

impl Calendar {
    /// Reads the file at `path`, as [`Calendar::read`] does.
    pub fn open(path: &Path, options: &CalendarOptions) -> Result<Self> {
        let mut bytes = Vec::new();
        // One extra byte lets `read` detect a file that exceeds the limit.
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
            .map_err(|error| {
                create_input_error(format!("cannot read {}: {error}", path.display()))
            })?;
        Self::read(&bytes, options).map_err(|error| error.with_context(path.display()))
    }

    /// Parses the contents of a file. The format is detected from the start of `bytes`.
    pub fn read(bytes: &[u8], options: &CalendarOptions) -> Result<Self> {
        sheets::LIMITS.check_file_bytes(bytes.len())?;
        let mut notes = Vec::new();
        let mut days = BTreeMap::new();
        for range in read_ranges(bytes, options, &mut notes)? {
            for date in range.list_dates()? {
                days.entry(date).or_insert_with(|| Holiday {
                    date,
                    name: range.name.clone(),
                    location: range.location.clone(),
                });
            }
            if days.len() > Trigger::MAX_NON_WORKING_DAYS {
                return Err(Code::OverLimit.with_message(format!(
                    "the calendar exceeds the limit of {} dates",
                    Trigger::MAX_NON_WORKING_DAYS
                )));
            }
        }
        Ok(Self { days: days.into_values().collect(), notes })
    }

    /// Returns the date of each day, for [`Trigger::non_working_days`].
    pub fn list_dates(&self) -> Vec<Date> {
        self.days.iter().map(|day| day.date).collect()
    }
}

fn read_ranges(
    bytes: &[u8],
    options: &CalendarOptions,
    notes: &mut Vec<String>,
) -> Result<Vec<DayRange>> {
    let sheets = if workbook::has_signature(bytes) {
        sheets::read_workbook(bytes, &options.table, notes)?
    } else {
        let lines = read_lines(bytes, &options.table, notes)?;
        if ical::is_icalendar(&lines) {
            return ical::read_events(&lines, notes);
        }
        vec![sheets::read_csv(&lines, &options.table)?]
    };
    let rows = date_rows::extract_date_rows(sheets, options, notes)?;
    let order = match options.date_order {
        Some(order) => order,
        None => {
            let order = date_order::infer_date_order(&rows, &options.table, notes)?;
            date_order::check_swapped_dates(&rows, order, &options.table)?;
            order
        }
    };
    rows.into_iter().map(|row| row.into_range(order)).collect()
}

/// Decodes a text file. Invalid UTF-8 is replaced and not rejected, because only the dates matter
/// and most dates are ASCII.
fn read_lines(bytes: &[u8], options: &TableOptions, notes: &mut Vec<String>) -> Result<Vec<Line>> {
    let mut decoded = Vec::new();
    text::decode(bytes, options).read_to_end(&mut decoded).map_err(map_read_error)?;
    let text = String::from_utf8_lossy(&decoded);
    if text.as_bytes() != decoded {
        notes.push(format!(
            "the file is not UTF-8, so names may be garbled; {} sets the encoding",
            options.format_name("encoding")
        ));
    }
    LineReader::new(text.as_bytes(), options).collect()
}
