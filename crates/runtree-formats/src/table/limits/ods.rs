//! Measures the cells of an .ods file, in which an attribute can repeat a cell, a row or a space.

use std::io::BufRead;

use quick_xml::events::{BytesStart, Event};

use super::{WorkbookLimits, WorkbookResult};

/// Keeps the product of two repeat counts within 64 bits.
const MAX_REPEAT_COUNT: u64 = u32::MAX as u64;

fn get_repeat_count(tag: &BytesStart, attribute: &str) -> u64 {
    let value = tag.try_get_attribute(attribute).ok().flatten().map(|attribute| attribute.value);
    value.map_or(1, |count| count.parse().unwrap_or(MAX_REPEAT_COUNT).clamp(1, MAX_REPEAT_COUNT))
}

/// Checks `content.xml`. Returns, for each sheet, the positions of the formulas that have no
/// result.
pub(super) fn check_content(
    xml: impl BufRead,
    limits: &WorkbookLimits,
) -> WorkbookResult<Vec<Vec<(u32, u32)>>> {
    let mut reader = quick_xml::Reader::from_reader(xml);
    let mut buffer = Vec::new();
    let mut uncached_formulas: Vec<Vec<_>> = Vec::new();
    // The rows of this sheet and the columns of this row so far, with their repeats.
    let mut row_count: u64 = 0;
    let mut column_count: u64 = 0;
    let mut row_repeat_count = 1;
    // How many copies calamine makes of the current cell. It is 0 outside a filled cell.
    let mut copy_count: u64 = 0;
    let mut max_filled_column = 0;
    let mut earlier_area: u64 = 0;
    let mut sheet_area = 0;
    let mut text_bytes: u64 = 0;
    loop {
        buffer.clear();
        let event = reader.read_event_into(&mut buffer)?;
        let is_empty_element = matches!(event, Event::Empty(_));
        let length = match &event {
            Event::Eof => return Ok(uncached_formulas),
            Event::Text(text) => text.len() as u64,
            Event::Start(tag) | Event::Empty(tag) => match tag.name().as_ref() {
                "table:table" => {
                    uncached_formulas.push(Vec::new());
                    earlier_area += std::mem::take(&mut sheet_area);
                    row_count = 0;
                    max_filled_column = 0;
                    0
                }
                "table:table-row" => {
                    row_repeat_count = get_repeat_count(tag, "table:number-rows-repeated");
                    row_count += row_repeat_count;
                    column_count = 0;
                    0
                }
                "table:table-cell" | "table:covered-table-cell" => {
                    let repeat_count = get_repeat_count(tag, "table:number-columns-repeated");
                    let position =
                        (row_count.saturating_sub(row_repeat_count) as u32, column_count as u32);
                    column_count += repeat_count;
                    let mut has_value = false;
                    let mut has_formula = false;
                    let mut length = 0;
                    for attribute in tag.attributes().flatten() {
                        let is_value = attribute.key.as_ref().starts_with("office:");
                        let is_formula = attribute.key.as_ref() == "table:formula";
                        has_value |= is_value;
                        has_formula |= is_formula;
                        if is_value || is_formula {
                            length += attribute.value.len() as u64;
                        }
                    }
                    copy_count = 0;
                    if has_value || has_formula {
                        copy_count = repeat_count * row_repeat_count;
                        max_filled_column = column_count.max(max_filled_column);
                        sheet_area = max_filled_column.saturating_mul(row_count);
                    }
                    // A formula whose result is empty text has a paragraph.
                    if has_formula
                        && !has_value
                        && is_empty_element
                        && let Some(positions) = uncached_formulas.last_mut()
                    {
                        positions.push(position);
                    }
                    length
                }
                "text:s" => get_repeat_count(tag, "text:c"),
                _ => 1,
            },
            Event::End(tag) if tag.name().as_ref() == "table:table-row" => {
                copy_count = 0;
                0
            }
            _ => 1,
        };
        if earlier_area.saturating_add(sheet_area) > limits.max_area {
            return Err(limits.create_area_error().into());
        }
        text_bytes = text_bytes.saturating_add(length.saturating_mul(copy_count));
        limits.check_text_bytes(text_bytes)?;
    }
}
