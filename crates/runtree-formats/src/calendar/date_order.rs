//! Infers the one [`DateOrder`] that applies to a whole file.

use jiff::civil::Date;

use super::{
    DateOrder,
    date_rows::{DateCell, DateRow},
};
use crate::{Result, TableOptions, create_input_error};

/// Eliminates each order in which some cell is not a valid date. If the remaining orders give
/// different dates, a column heading must state the order.
pub(super) fn infer_date_order(
    rows: &[DateRow],
    options: &TableOptions,
    notes: &mut Vec<String>,
) -> Result<DateOrder> {
    let iter_cells = || rows.iter().flat_map(DateRow::iter_cells);
    let mut valid_orders = DateOrder::ALL.to_vec();
    // The last cell that eliminated an order.
    let mut deciding_cell = None;
    for cell in iter_cells() {
        let previous_count = valid_orders.len();
        valid_orders.retain(|order| cell.get_date(*order).is_some());
        if valid_orders.is_empty()
            && let Some(earlier_cell) = deciding_cell
        {
            return Err(create_input_error(format!(
                "{earlier_cell} and {cell} have day and month in different orders; write every \
                 date in one order"
            )));
        }
        if valid_orders.len() < previous_count {
            deciding_cell = Some(cell);
        }
    }

    let heading_order =
        rows.iter().find_map(|row| row.heading_order).filter(|order| valid_orders.contains(order));
    if heading_order.is_none() {
        for cell in iter_cells() {
            check_unambiguous(cell, &valid_orders, options)?;
        }
    }
    let order = heading_order.or(valid_orders.first().copied()).unwrap_or(DateOrder::Dmy);

    let depends_on_order = iter_cells().any(|cell| list_dates(cell, &DateOrder::ALL).len() > 1);
    if depends_on_order {
        let evidence = match (heading_order, deciding_cell) {
            (None, Some(cell)) => cell.to_string(),
            _ => "the heading".into(),
        };
        notes.push(format!("dates are read as {}, as {evidence} shows", order.as_str()));
    }
    Ok(order)
}

/// Returns the dates that `cell` denotes in `orders`, without consecutive duplicates.
fn list_dates(cell: &DateCell, orders: &[DateOrder]) -> Vec<Date> {
    let mut dates: Vec<_> = orders.iter().filter_map(|order| cell.get_date(*order)).collect();
    dates.dedup();
    dates
}

fn check_unambiguous(cell: &DateCell, orders: &[DateOrder], options: &TableOptions) -> Result<()> {
    let dates = list_dates(cell, orders);
    if dates.len() <= 1 {
        return Ok(());
    }
    let date_texts: Vec<_> = dates.iter().map(Date::to_string).collect();
    let order_names: Vec<_> = orders.iter().map(|order| order.as_str()).collect();
    Err(create_input_error(format!(
        "{cell} could be {}, and nothing in the file determines which; set {} to {}",
        date_texts.join(" or "),
        options.format_name("date_order"),
        order_names.join(" or ")
    )))
}

/// Rejects a list that was pasted into a spreadsheet whose locale has the other date order.
///
/// Such a spreadsheet converts each date whose day is at most 12, swapping its day and month, and
/// leaves the others as text. The list is then unsorted, and sorted once the swaps are reversed.
pub(super) fn check_swapped_dates(
    rows: &[DateRow],
    order: DateOrder,
    options: &TableOptions,
) -> Result<()> {
    let dates: Vec<_> =
        rows.iter().map(|row| row.start.resolve_date(order)).collect::<Result<_>>()?;
    let has_text_date = rows.iter().any(|row| !row.start.is_typed_date);
    if !has_text_date || dates.is_sorted() {
        return Ok(());
    }

    let mut restored_dates = Vec::new();
    for (row, date) in rows.iter().zip(&dates) {
        match reverse_swap(&row.start, *date) {
            Some(restored_date) => restored_dates.push(restored_date),
            None => return Ok(()),
        }
    }
    if !restored_dates.is_sorted() {
        return Ok(());
    }
    for ((row, date), restored_date) in rows.iter().zip(dates).zip(restored_dates) {
        if date != restored_date {
            return Err(create_input_error(format!(
                "{} is probably {restored_date}, with day and month swapped by the spreadsheet; \
                 enter the dates again, or set {} to accept them unchanged",
                row.start,
                options.format_name("date_order")
            )));
        }
    }
    Ok(())
}

/// Returns the date that was pasted, or `None` if such a paste cannot have produced `cell`.
fn reverse_swap(cell: &DateCell, date: Date) -> Option<Date> {
    if cell.is_typed_date {
        Date::new(date.year(), date.day(), date.month()).ok()
    } else {
        (date.day() > 12).then_some(date)
    }
}
