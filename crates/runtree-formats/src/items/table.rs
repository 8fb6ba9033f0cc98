//! Converts each row of a table to a JSON object.

use std::iter::Peekable;

use runtree_core::{Json, Problem};
use serde::{Serialize, Serializer};

use super::{
    Items, Reporter,
    header::{self, Header},
    row_classifier::{RowClass, RowClassifier},
};
use crate::{
    Result, TableOptions, create_input_error,
    table::{self, CellKind, Row, UNCACHED_FORMULA, format_cell_reference, format_column},
};

/// The number of rows from which the header and the types of the columns are inferred.
const SAMPLE_ROW_COUNT: usize = 200;
/// Further skipped rows are only counted.
const MAX_NOTE_COUNT: u64 = 20;
/// After this many items, an error no longer suggests that a row is the header.
const HEADER_ADVICE_ITEM_LIMIT: u64 = 10;
const MAX_EXCERPT_CHARS: usize = 60;

pub(super) fn open_table(
    rows: impl Iterator<Item = Result<Row>> + Send + 'static,
    options: &TableOptions,
    mut report: Reporter,
) -> Result<Items> {
    let mut rows = table::skip_rows(rows, options);
    let mut sample: Vec<_> = rows.by_ref().take(SAMPLE_ROW_COUNT).collect::<Result<_>>()?;
    let mut skipped_count = 0;
    let header = if let Some(names) = &options.columns {
        Header::from_names(names, options)?
    } else if let Some(number) = options.header_row {
        if sample.first().is_none_or(|row| row.number != number.get()) {
            let setting = options.format_setting("header_row", number);
            return Err(create_input_error(format!("{setting} is an empty or skipped row")));
        }
        let row = sample.remove(0);
        Header::from_row(row, sample.first(), options)?
    } else if sample.is_empty() {
        return Ok(Box::new(std::iter::empty()));
    } else {
        let index = header::find_header_index(&sample, options)?;
        for row in sample.drain(..index) {
            report_skipped_row(&mut report, &mut skipped_count, &row, "above the header");
        }
        let row = sample.remove(0);
        Header::from_row(row, sample.first(), options)?
    };
    if let Some(row) = &header.row {
        check_formulas(row)?;
    }
    Ok(Box::new(TableItems {
        classifier: RowClassifier::new(&header, &sample),
        rows: sample.into_iter().map(Ok).chain(rows).peekable(),
        header,
        options: options.clone(),
        report,
        item_count: 0,
        skipped_count,
        is_finished: false,
    }))
}

fn format_excerpt(row: &Row) -> String {
    format!("{:?}", row.get_label().chars().take(MAX_EXCERPT_CHARS).collect::<String>())
}

fn report_skipped_row(
    report: &mut Reporter,
    skipped_count: &mut u64,
    row: &Row,
    description: &str,
) {
    *skipped_count += 1;
    if *skipped_count <= MAX_NOTE_COUNT {
        report(format!(
            "skipped {}, which is {description}: {}",
            row.format_location(),
            format_excerpt(row)
        ));
    }
}

fn check_formulas(row: &Row) -> Result<()> {
    for cell in row.iter_cells() {
        let cause = match cell.kind {
            CellKind::UncachedFormula => UNCACHED_FORMULA.into(),
            CellKind::Error => format!("it has the error {}; correct the formula", cell.text),
            _ => continue,
        };
        let reference = format_cell_reference(row.number, cell.column);
        return Err(create_input_error(format!("{reference}: {cause}")));
    }
    Ok(())
}

struct TableItems<I: Iterator> {
    rows: Peekable<I>,
    header: Header,
    classifier: RowClassifier,
    options: TableOptions,
    report: Reporter,
    item_count: u64,
    skipped_count: u64,
    is_finished: bool,
}

impl<I: Iterator<Item = Result<Row>>> TableItems<I> {
    fn read_item(&mut self) -> Result<Option<Json>> {
        while let Some(row) = self.rows.next().transpose()? {
            if !self.options.all_rows {
                let next = match self.rows.peek() {
                    Some(Err(error)) => return Err(error.clone()),
                    next => next.and_then(|next| next.as_ref().ok()),
                };
                let is_final = next.is_none();
                match self.classifier.classify_row(&row, next, &self.header) {
                    RowClass::Item => {}
                    RowClass::Skipped(description) => {
                        report_skipped_row(
                            &mut self.report,
                            &mut self.skipped_count,
                            &row,
                            description,
                        );
                        continue;
                    }
                    RowClass::Ambiguous(description) => {
                        let cause = format!("{} looks like {description}", format_excerpt(&row));
                        return Err(self.create_row_error(&row, &cause, is_final));
                    }
                }
            }
            check_formulas(&row)?;
            self.check_shape(&row)?;
            self.item_count += 1;
            return Json::encode(&RowObject { header: &self.header, row: &row }).map(Some);
        }
        self.report_summary();
        Ok(None)
    }

    /// An error that names the options which make `row` an item, or skip it.
    fn create_row_error(&self, row: &Row, cause: &str, is_final: bool) -> Problem {
        let options = &self.options;
        // A negative row number remains correct when the file grows.
        let can_count_from_end = is_final && options.skip_rows.iter().all(|number| *number > 0);
        let mut numbers: Vec<_> = options.skip_rows.iter().map(i64::to_string).collect();
        numbers.push(if can_count_from_end { "-1".into() } else { row.number.to_string() });
        let could_be_header = self.item_count < HEADER_ADVICE_ITEM_LIMIT
            && options.columns.is_none()
            && !row.has_typed_value()
            && !is_final;
        let header_advice = if could_be_header {
            format!(", {} if it is the header", options.format_setting("header_row", row.number))
        } else {
            String::new()
        };
        create_input_error(format!(
            "{}: {cause}; set {} to skip it{header_advice}, or {} if every row is an item",
            row.format_location(),
            options.format_setting("skip_rows", numbers.join(",")),
            options.format_name("all_rows")
        ))
    }

    fn check_shape(&self, row: &Row) -> Result<()> {
        let header = &self.header;
        let is_named = |column: usize| {
            column < header.stated_column_count
                || header.columns.binary_search_by_key(&column, |(column, _)| *column).is_ok()
        };
        if let Some(cell) = row.iter_cells().find(|cell| !is_named(cell.column)) {
            let options = &self.options;
            let source = match &header.row {
                Some(row) => format!("the header on {}", row.format_location()),
                None => options.format_name("columns"),
            };
            let quote_advice = match row.field_count {
                Some(_) => format!(
                    ", quote a cell that contains the delimiter, set {}",
                    options.format_name("delimiter")
                ),
                None => String::new(),
            };
            return Err(create_input_error(format!(
                "{}: column {} has a value, but no name in {source}; name it{quote_advice}, or set {} \
                 if another row is the header",
                row.format_location(),
                format_column(cell.column),
                options.format_name("header_row")
            )));
        }
        let expected_count = header.columns.last().map_or(0, |(column, _)| column + 1);
        match row.field_count {
            Some(count) if count < expected_count && !self.options.all_rows => {
                let cause = format!("it has {count} of the {expected_count} fields");
                Err(self.create_row_error(row, &cause, false))
            }
            _ => Ok(()),
        }
    }

    fn report_summary(&mut self) {
        let names: Vec<_> =
            self.header.columns.iter().map(|(_, name)| format!("`{name}`")).collect();
        let get_plural_suffix = |count: u64| if count == 1 { "" } else { "s" };
        let skipped = match self.skipped_count {
            0 => String::new(),
            count => format!("; {count} skipped"),
        };
        (self.report)(format!(
            "{} row{} with the column{} {}{skipped}",
            self.item_count,
            get_plural_suffix(self.item_count),
            get_plural_suffix(names.len() as u64),
            names.join(", ")
        ));
    }
}

impl<I: Iterator<Item = Result<Row>>> Iterator for TableItems<I> {
    type Item = Result<Json>;

    fn next(&mut self) -> Option<Result<Json>> {
        if self.is_finished {
            return None;
        }
        let item = self.read_item().transpose();
        self.is_finished = !matches!(item, Some(Ok(_)));
        item
    }
}

/// Every cell stays text, so `007` does not become 7.
struct RowObject<'a> {
    header: &'a Header,
    row: &'a Row,
}

impl Serialize for RowObject<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        let get_text = |column: usize| self.row.find_cell(column).map_or("", |cell| cell.text);
        serializer
            .collect_map(self.header.columns.iter().map(|(column, name)| (name, get_text(*column))))
    }
}
