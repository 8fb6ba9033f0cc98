//! Recognizes a row of totals, by its label and by the sums of the rows above it.

use super::cells::parse_amount;
use crate::table::{Cell, Row};

const TOTAL_WORDS: [&str; 32] = [
    "all",
    "overall",
    "count",
    "σ",
    "total",
    "totals",
    "subtotal",
    "sum",
    "average",
    "summe",
    "gesamt",
    "gesamtsumme",
    "gesamtergebnis",
    "insgesamt",
    "zwischensumme",
    "totaal",
    "totale",
    "totaux",
    "totalt",
    "suma",
    "soma",
    "razem",
    "toplam",
    "итого",
    "всего",
    "合计",
    "合計",
    "总计",
    "総計",
    "小计",
    "小計",
    "합계",
];
const TOTAL_QUALIFIERS: [&str; 6] = ["grand", "sub", "general", "geral", "général", "sous"];
/// These are also common as values, so a row needs more than one of them to look like a total.
const CATEGORY_WORDS: [&str; 5] = ["all", "overall", "count", "average", "sum"];
const MAX_LABEL_BYTES: usize = 80;
/// A sum of fewer amounts, such as 1 + 2 = 3, is often a coincidence.
const MIN_UNLABELED_ADDEND_COUNT: u64 = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TotalMatch {
    /// Its label is only `Total` or the like, and each other cell is the sum of its column.
    Certain,
    Possible,
    None,
}

#[derive(Clone, Copy, Default)]
struct Sum {
    amount: f64,
    /// The number of nonzero amounts in it.
    addend_count: u64,
}

/// The sums of the items so far, for each column.
pub(super) struct ColumnSums {
    overall: Vec<Sum>,
    /// Since the last row of totals, or the last empty row.
    group: Vec<Sum>,
}

impl ColumnSums {
    pub fn new(column_count: usize) -> Self {
        let sums = vec![Sum::default(); column_count];
        Self { overall: sums.clone(), group: sums }
    }

    pub fn add_row(&mut self, row: &Row) {
        if row.follows_empty_row {
            self.end_group();
        }
        for cell in row.iter_cells() {
            let Some(amount) = parse_amount(cell.text).filter(|amount| *amount != 0.0) else {
                continue;
            };
            for sum in [&mut self.overall, &mut self.group]
                .into_iter()
                .filter_map(|sums| sums.get_mut(cell.column))
            {
                sum.amount += amount;
                sum.addend_count += 1;
            }
        }
    }

    pub fn end_group(&mut self) {
        self.group.fill(Sum::default());
    }

    /// Whether `cell` is the sum of at least `min_addend_count` amounts in its column.
    fn is_sum(&self, cell: &Cell, min_addend_count: u64) -> bool {
        let mut sums =
            [&self.overall, &self.group].into_iter().filter_map(|sums| sums.get(cell.column));
        parse_amount(cell.text).is_some_and(|amount| {
            sums.any(|sum| {
                sum.addend_count >= min_addend_count
                    && (sum.amount - amount).abs() <= 1e-9 * amount.abs().max(1.0)
            })
        })
    }

    /// `is_sparse`: `row` has fewer cells than most rows. `is_last`: it ends a block of rows.
    pub fn match_row(&self, row: &Row, is_sparse: bool, is_last: bool) -> TotalMatch {
        let label_cell = row.iter_cells().find(|cell| !cell.is_typed_value());
        let label = label_cell.map(|cell| cell.text).filter(|label| label.len() <= MAX_LABEL_BYTES);
        let label = label.unwrap_or_default().to_lowercase();
        let words = label
            .split(|character: char| !character.is_alphanumeric())
            .filter(|word| !word.is_empty());
        let other_cells = row
            .iter_cells()
            .filter(|cell| label_cell.is_none_or(|label| label.column != cell.column));

        if !words.clone().any(|word| TOTAL_WORDS.contains(&word)) {
            let has_empty_label = is_sparse && row.find_cell(0).is_none();
            let min_addend_count = if has_empty_label { 2 } else { MIN_UNLABELED_ADDEND_COUNT };
            let mut amounts =
                row.iter_cells().filter(|cell| parse_amount(cell.text).is_some()).peekable();
            let is_sum = |cell| self.is_sum(&cell, min_addend_count);
            let is_total = if has_empty_label {
                amounts.any(is_sum)
            } else {
                is_last && amounts.peek().is_some() && amounts.all(is_sum)
            };
            return if is_total { TotalMatch::Possible } else { TotalMatch::None };
        }

        let is_plain_label = words
            .clone()
            .all(|word| TOTAL_WORDS.contains(&word) || TOTAL_QUALIFIERS.contains(&word));
        if is_plain_label
            && row.count_cells() > 1
            && other_cells.clone().all(|cell| self.is_sum(&cell, 2))
        {
            return TotalMatch::Certain;
        }
        let has_only_values =
            other_cells.clone().all(|cell| cell.is_typed_value() || cell.is_placeholder());
        let is_first_cell = label_cell.is_some_and(|cell| cell.text == row.get_label());
        let has_amount = other_cells.clone().any(|cell| parse_amount(cell.text).is_some());
        let is_category = words.clone().any(|word| CATEGORY_WORDS.contains(&word));
        // The company `Total Fitness` is an item, unless its row shows otherwise.
        let is_possible = (is_plain_label && !is_category && has_amount)
            || (has_only_values && is_plain_label && is_first_cell && (is_last || is_sparse))
            || (has_only_values
                && is_first_cell
                && is_last
                && (is_sparse || row.follows_empty_row))
            || other_cells
                .clone()
                .any(|cell| self.is_sum(&cell, if is_plain_label { 1 } else { 2 }));
        if is_possible { TotalMatch::Possible } else { TotalMatch::None }
    }
}
