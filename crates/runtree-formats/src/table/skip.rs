//! Removes the rows that the options exclude.

use std::collections::{HashSet, VecDeque};

use super::Row;
use crate::{Result, TableOptions};

/// Removes the rows that are above `options.header_row` or in `options.skip_rows`.
pub(crate) fn skip_rows<I: Iterator<Item = Result<Row>>>(
    mut rows: I,
    options: &TableOptions,
) -> impl Iterator<Item = Result<Row>> + use<I> {
    let first_number = options.header_row.map_or(0, |number| number.get());
    let skipped: HashSet<i64> = options.skip_rows.iter().copied().collect();
    // A row's distance from the end is known only once this many rows after it have been read.
    let lookahead = skipped.iter().copied().fold(0, i64::min).unsigned_abs() as usize;
    let mut buffer = VecDeque::new();
    let mut is_exhausted = false;
    std::iter::from_fn(move || {
        loop {
            while !is_exhausted && buffer.len() <= lookahead {
                match rows.next() {
                    Some(Ok(row)) => buffer.push_back(row),
                    Some(Err(error)) => return Some(Err(error)),
                    None => is_exhausted = true,
                }
            }
            let number_from_end = -(buffer.len() as i64);
            let row = buffer.pop_front()?;
            if row.number >= first_number
                && !skipped.contains(&(row.number as i64))
                && !skipped.contains(&number_from_end)
            {
                return Some(Ok(row));
            }
        }
    })
}
