//! Splits the lines of a CSV file into rows.
//!
//! `csv_core` parses the fields. It accepts any input, so this module checks the quotes.

use std::cmp::Reverse;

use csv_core::{ReadFieldResult, Terminator};
use runtree_core::{Problem, limits};

use super::{CellKind, Row};
use crate::{
    Delimiter, Result, TableOptions, create_input_error,
    text::{Line, MAX_LINE_BYTES},
};

/// The number of rows from which the delimiter is inferred.
const SAMPLE_ROW_COUNT: usize = 200;
/// Ends each record for `csv_core`, which would otherwise drop empty lines. It never occurs in
/// UTF-8.
const RECORD_TERMINATOR: u8 = 0xFE;

/// The delimiter that Excel's `sep=;` line states.
pub(crate) fn parse_delimiter_line(line: &Line) -> Option<Delimiter> {
    let text = line.text.trim_end_matches(['\r', '\n']).trim_matches('"');
    let (prefix, rest) = text.split_at_checked(4)?;
    let is_stated = line.number == 1 && prefix.eq_ignore_ascii_case("sep=");
    rest.get(..1).filter(|_| is_stated)?.parse().ok()
}

/// How consistently a delimiter splits the rows of a sample. The fields are compared in order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct DelimiterScore {
    /// The number of rows that have `field_count` fields.
    row_count: usize,
    /// The most frequent field count above 1.
    field_count: usize,
    /// Whether `row_count` is at least half of the rows.
    is_consistent: bool,
}

/// The candidate that splits the most rows of `sample` into one number of fields, and at least half
/// of them. If there is none, the file has one column.
pub(crate) fn infer_delimiter(sample: &[Line], options: &TableOptions) -> Result<Delimiter> {
    let first_number = options.header_row.map_or(0, |number| number.get());
    let compute_score = |delimiter| {
        let lines = sample.iter().filter(|line| line.number >= first_number).cloned().map(Ok);
        let rows = CsvReader::new(lines, delimiter).map_while(Result::ok).take(SAMPLE_ROW_COUNT);
        let mut field_counts: Vec<_> = rows.filter_map(|row| row.field_count).collect();
        field_counts.sort_unstable();
        let groups = field_counts.chunk_by(|left, right| left == right);
        let largest_group = groups.filter(|group| group[0] > 1).max_by_key(|group| group.len())?;
        Some(DelimiterScore {
            row_count: largest_group.len(),
            field_count: largest_group[0],
            is_consistent: largest_group.len() * 2 >= field_counts.len(),
        })
    };
    let mut scores = Delimiter::CANDIDATES.map(|delimiter| (compute_score(delimiter), delimiter));
    scores.sort_by_key(|(score, _)| Reverse(*score));
    let [(best_score, best_delimiter), (second_score, second_delimiter), ..] = scores;
    let Some(best_score) = best_score.filter(|score| score.is_consistent) else {
        return Ok(Delimiter::CANDIDATES[0]);
    };
    if second_score.is_some_and(|score| score.row_count == best_score.row_count) {
        return Err(create_input_error(format!(
            "line {}: the delimiter could be {:?} or {:?}; set {}",
            first_number.max(1),
            char::from(best_delimiter.0),
            char::from(second_delimiter.0),
            options.format_name("delimiter")
        )));
    }
    Ok(best_delimiter)
}

/// An iterator over the rows that are not empty.
pub(crate) struct CsvReader<I> {
    lines: I,
    delimiter: u8,
    parser: csv_core::Reader,
    /// The lines of the current record, and then `RECORD_TERMINATOR`.
    record: Vec<u8>,
    /// The terminator of the last line in `record`.
    line_terminator: &'static str,
    line_count: usize,
    field_buffer: Vec<u8>,
}

/// A field that `CsvReader::read_field` has parsed.
struct Field {
    /// The offset in the record of the delimiter or terminator after it.
    end_offset: usize,
    /// The length of its value in the field buffer.
    length: usize,
    is_last: bool,
}

impl<I: Iterator<Item = Result<Line>>> CsvReader<I> {
    pub fn new(lines: I, delimiter: Delimiter) -> Self {
        let parser = csv_core::ReaderBuilder::new()
            .delimiter(delimiter.0)
            .terminator(Terminator::Any(RECORD_TERMINATOR))
            .build();
        Self {
            lines,
            delimiter: delimiter.0,
            parser,
            record: Vec::new(),
            line_terminator: "",
            line_count: 0,
            field_buffer: Vec::new(),
        }
    }

    fn append_line(&mut self, line: &Line) {
        let terminator = ["\r\n", "\n", "\r"].into_iter().find(|end| line.text.ends_with(end));
        self.line_terminator = terminator.unwrap_or_default();
        self.line_count += 1;
        self.record.extend(line.text.trim_end_matches(['\r', '\n']).as_bytes());
        self.record.push(RECORD_TERMINATOR);
        self.field_buffer.resize(self.field_buffer.len().max(self.record.len() + 1), 0);
    }

    /// Parses the field at `offset`, and reads more lines while it is inside quotes.
    fn read_field(&mut self, mut offset: usize, row_number: u64) -> Result<Field> {
        let mut length = 0;
        loop {
            let (result, read_count, written_count) =
                self.parser.read_field(&self.record[offset..], &mut self.field_buffer[length..]);
            offset += read_count;
            length += written_count;
            if let ReadFieldResult::Field { record_end } = result {
                return Ok(Field { end_offset: offset - 1, length, is_last: record_end });
            }
            // The record terminator was inside quotes. Replace it with the line's own.
            let line = self.lines.next().ok_or_else(|| create_quote_error(row_number))??;
            offset -= 1;
            length -= 1;
            self.record.truncate(offset);
            self.record.extend(self.line_terminator.as_bytes());
            self.append_line(&line);
            if self.record.len() > MAX_LINE_BYTES {
                let subject = format!("the quoted cell that begins on line {row_number}");
                return Err(limits::build_payload_size_error(&subject, MAX_LINE_BYTES));
            }
        }
    }

    fn read_record(&mut self, first_line: &Line) -> Result<Row> {
        self.record.clear();
        self.line_count = 0;
        self.append_line(first_line);
        let mut row = Row::new(first_line.number);
        let mut offset = 0;
        for column in 0.. {
            // A quote after spaces still opens a quoted field.
            if self.delimiter != b' ' {
                offset += self.record[offset..].iter().take_while(|byte| **byte == b' ').count();
            }
            let field = self.read_field(offset, row.number)?;
            let source = self.record[offset..field.end_offset].trim_ascii_end();
            let value = if !source.starts_with(b"\"") || is_well_quoted(source) {
                &self.field_buffer[..field.length]
            } else if source.contains(&self.delimiter)
                || source.contains(&b'\n')
                || source.contains(&b'\r')
            {
                return Err(create_quote_error(row.number));
            } else {
                // The quotes are part of the text, as in `"Big" Joe`.
                source
            };
            row.push_cell(column, &String::from_utf8_lossy(value), CellKind::Text);
            offset = field.end_offset + 1;
            if field.is_last {
                row.field_count = Some(column + 1);
                row.has_record_like_lines = self.has_record_like_lines(column);
                break;
            }
        }
        Ok(row)
    }

    /// Two stray quotes make one valid field of the lines between them. In prose, unlike in a
    /// record, a space follows a comma.
    fn has_record_like_lines(&self, delimiter_count: usize) -> bool {
        let is_record = |line: &[u8]| {
            let delimiters =
                line.windows(2).filter(|pair| pair[0] == self.delimiter && pair[1] != b' ');
            delimiters.count() + usize::from(line.ends_with(&[self.delimiter])) >= delimiter_count
        };
        let lines = self.record.split(|byte| b"\r\n".contains(byte));
        self.line_count > 1
            && delimiter_count > 0
            && lines.filter(|line| !line.is_empty()).all(is_record)
    }

    fn read_row(&mut self) -> Result<Option<Row>> {
        let mut follows_empty_row = false;
        while let Some(line) = self.lines.next().transpose()? {
            if parse_delimiter_line(&line).is_some() {
                continue;
            }
            if !line.text.trim().is_empty() {
                let mut row = self.read_record(&line)?;
                row.follows_empty_row = follows_empty_row;
                if !row.is_empty() {
                    return Ok(Some(row));
                }
            }
            follows_empty_row = true;
        }
        Ok(None)
    }
}

impl<I: Iterator<Item = Result<Line>>> Iterator for CsvReader<I> {
    type Item = Result<Row>;

    fn next(&mut self) -> Option<Result<Row>> {
        self.read_row().transpose()
    }
}

/// Whether `source`, which begins with a quote, ends with one and doubles each quote in between.
fn is_well_quoted(source: &[u8]) -> bool {
    source[1..].strip_suffix(b"\"").is_some_and(|content| {
        let mut runs = content.chunk_by(|left, right| left == right);
        runs.all(|run| run[0] != b'"' || run.len() % 2 == 0)
    })
}

fn create_quote_error(line_number: u64) -> Problem {
    create_input_error(format!(
        "line {line_number}: a cell opens a quote that is not closed at the cell's end; close it, \
         and write a quote inside a quoted cell twice"
    ))
}
