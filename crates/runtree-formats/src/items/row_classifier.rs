//! Decides whether a row below the header is an item.

use std::collections::HashSet;

use super::{
    header::{self, Header},
    totals::{ColumnSums, TotalMatch},
};
use crate::table::Row;

/// A cell with this many more words than any other in its column is prose.
const MIN_EXTRA_WORD_COUNT: usize = 3;

/// The string describes the row for a message, such as "a repeated header".
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RowClass {
    Item,
    Skipped(&'static str),
    Ambiguous(&'static str),
}

pub(super) struct RowClassifier {
    /// The number of filled cells in most items.
    usual_cell_count: usize,
    typed_columns: HashSet<usize>,
    /// For each column, the largest number of words in a cell of a sampled row that has several
    /// cells.
    max_word_counts: Vec<usize>,
    sums: ColumnSums,
    item_count: u64,
    /// The fewest filled cells in an item so far.
    min_cell_count: usize,
    is_first_row: bool,
    /// Whether the row above was skipped.
    follows_skipped_row: bool,
}

impl RowClassifier {
    /// `sample` is the first rows below the header.
    pub fn new(header: &Header, sample: &[Row]) -> Self {
        let column_count = header.columns.last().map_or(0, |(column, _)| column + 1);
        // A few notes must not outnumber the items of a short table.
        let wide_rows: Vec<_> =
            sample.iter().filter(|row| row.count_cells() > 1).cloned().collect();
        // A block is a sequence of rows with no empty row between them.
        let first_block =
            sample.chunk_by(|_, next| !next.follows_empty_row).next().unwrap_or_default();
        let usual_cell_count = header::find_usual_cell_count(first_block);
        let items = if usual_cell_count > 1 { &wide_rows[..] } else { first_block };
        let mut max_word_counts = vec![0; column_count];
        for cell in items.iter().flat_map(Row::iter_cells) {
            if let Some(count) = max_word_counts.get_mut(cell.column) {
                *count = cell.count_words().max(*count);
            }
        }
        Self {
            usual_cell_count,
            // The first row may be a second header.
            typed_columns: header::find_typed_columns(
                items.get(1..).filter(|rest| !rest.is_empty()).unwrap_or(items),
            ),
            max_word_counts,
            sums: ColumnSums::new(column_count),
            item_count: 0,
            min_cell_count: usize::MAX,
            is_first_row: true,
            follows_skipped_row: false,
        }
    }

    /// Call it once for each row, in order. `next` is the row below.
    pub fn classify_row(&mut self, row: &Row, next: Option<&Row>, header: &Header) -> RowClass {
        let class = match self.find_class(row, next, header) {
            // In one column, the shape of a row cannot show that it is not an item.
            RowClass::Skipped(description) if header.columns.len() == 1 && !row.is_decoration() => {
                RowClass::Ambiguous(description)
            }
            class => class,
        };
        self.follows_skipped_row = class != RowClass::Item;
        self.is_first_row = false;
        match class {
            RowClass::Item => {
                self.sums.add_row(row);
                self.item_count += 1;
                self.min_cell_count = row.count_cells().min(self.min_cell_count);
            }
            _ => self.sums.end_group(),
        }
        class
    }

    fn find_class(&self, row: &Row, next: Option<&Row>, header: &Header) -> RowClass {
        if row.has_record_like_lines {
            return RowClass::Ambiguous("several rows that a stray quote has joined");
        }
        if header.row.as_ref().is_some_and(|header| header.has_same_cells(row)) {
            return RowClass::Skipped("a repeated header");
        }
        if row.is_decoration() {
            return RowClass::Skipped("a separator line");
        }
        let is_sparse = row.count_cells() < self.usual_cell_count;
        let is_last = next.is_none_or(|next| {
            next.follows_empty_row || (next.count_cells() == 1 && self.usual_cell_count > 1)
        });
        match self.sums.match_row(row, is_sparse, is_last) {
            TotalMatch::Certain => return RowClass::Skipped("a row of totals"),
            TotalMatch::Possible => return RowClass::Ambiguous("a row of totals"),
            TotalMatch::None => {}
        }

        let begins_block = row.follows_empty_row || self.follows_skipped_row;
        if let Some(cell) = row.iter_cells().next().filter(|_| row.count_cells() == 1) {
            if row.has_note_marker() && is_sparse && begins_block {
                return RowClass::Skipped("a note");
            }
            let word_count = cell.count_words();
            let is_prose = || {
                let max_word_count = self.max_word_counts.get(cell.column).copied().unwrap_or(0);
                word_count >= max_word_count + MIN_EXTRA_WORD_COUNT
            };
            let is_unlike_column = word_count > 1
                && self.typed_columns.contains(&cell.column)
                && !cell.is_typed_value();
            let is_heading =
                is_sparse && begins_block && !self.is_first_row && !cell.is_typed_value();
            if row.has_note_marker()
                || is_unlike_column
                || is_heading
                || ((is_sparse || (begins_block && is_last)) && is_prose())
            {
                return RowClass::Ambiguous("a note or a heading");
            }
        } else if (begins_block || is_last) && row.get_label().ends_with(':') {
            return RowClass::Ambiguous("a note");
        }

        let missing_cell_count = if self.item_count >= 2 {
            self.min_cell_count.saturating_sub(row.count_cells())
        } else {
            0
        };
        let is_footer = if begins_block {
            missing_cell_count >= 1 || (self.item_count > 0 && row.has_note_label())
        } else {
            is_last && missing_cell_count >= 2 && row.count_cells() == 1
        };
        if is_footer {
            return RowClass::Ambiguous("a note or a heading");
        }

        if self.is_first_row
            && row.find_cell(0).is_none()
            && self.typed_columns.contains(&0)
            && !row.has_typed_value()
        {
            return RowClass::Ambiguous("a header or a row of units");
        }
        if (self.is_first_row || begins_block) && header::has_names_in(row, &self.typed_columns) {
            let is_unit = |text: &str| text.starts_with(['(', '[']) && text.ends_with([')', ']']);
            if row.iter_cells().all(|cell| is_unit(cell.text)) {
                return RowClass::Skipped("a row of units");
            }
            return RowClass::Ambiguous("a header or a row of units");
        }
        RowClass::Item
    }
}
