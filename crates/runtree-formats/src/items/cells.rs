//! Classifies the text of a cell, to tell data from column names, totals and notes.

use crate::table::{Cell, CellKind, Row};

/// Text that stands for a missing value in a column of any type.
const PLACEHOLDERS: [&str; 11] =
    ["-", "–", "—", "?", "n/a", "na", "nan", "null", "none", "tbd", "unknown"];
/// Words that begin a note when a colon follows them.
const NOTE_LABELS: [&str; 22] = [
    "note",
    "notes",
    "nb",
    "source",
    "sources",
    "remark",
    "total",
    "exported",
    "generated",
    "printed",
    "updated",
    "quelle",
    "hinweis",
    "stand",
    "remarque",
    "fuente",
    "fonte",
    "nota",
    "bron",
    "注",
    "出典",
    "来源",
];

/// The amount in text such as `1200`, `$1,200.50`, `1.200,50 €` or `(12)`. A single separator
/// before three digits groups thousands, unless it is a point.
pub(super) fn parse_amount(text: &str) -> Option<f64> {
    if text.starts_with(char::is_alphabetic) {
        return None;
    }
    if let Ok(amount) = text.parse::<f64>() {
        return Some(amount).filter(|amount| amount.is_finite());
    }
    let is_symbol =
        |character: char| character.is_whitespace() || "$€£¥₹%()+-−".contains(character);
    let number = text.trim_matches(is_symbol);
    if !number
        .chars()
        .all(|character| character.is_ascii_digit() || ".,' \u{a0}\u{202f}".contains(character))
    {
        return None;
    }
    let is_decimal_separator = |offset: &usize| {
        let separator = &number[*offset..=*offset];
        number.matches(separator).count() == 1
            && (number.len() - offset != 4 || separator == "." || number.contains('.'))
    };
    let decimal_offset = number.rfind(['.', ',']).filter(is_decimal_separator);
    let plain = number.char_indices().filter_map(|(offset, character)| match character {
        _ if Some(offset) == decimal_offset => Some('.'),
        _ => character.is_ascii_digit().then_some(character),
    });
    let amount: f64 = plain.collect::<String>().parse().ok()?;
    Some(if text.contains(['-', '−', '(']) { -amount } else { amount })
}

impl Cell<'_> {
    /// Whether it is data by its form, and so not a column name: a number, a date, a time, a phone
    /// number, a boolean, a UUID, an email address, a URL or a path.
    pub(super) fn is_typed_value(&self) -> bool {
        let text = self.text;
        if self.kind != CellKind::Text {
            return true;
        }
        // A unit of thousands, such as `£'000`.
        if text.trim_start_matches(|character: char| !character.is_alphanumeric()) == "000"
            && text != "000"
        {
            return false;
        }
        let is_numeric = text.contains(|character: char| character.is_ascii_digit())
            && !text.starts_with(['T', 'Z'])
            && text.chars().all(|character| !character.is_alphabetic() || "TZ".contains(character));
        let is_uuid =
            text.len() == 36 && text.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
        let is_email =
            text.split_once('@').is_some_and(|(user, host)| !user.is_empty() && host.contains('.'));
        let is_locator =
            is_email || text.contains("://") || text.starts_with('/') || text.starts_with("./");
        is_numeric
            || is_uuid
            || (is_locator && !text.contains(' '))
            || ["true", "false"].iter().any(|word| text.eq_ignore_ascii_case(word))
            || parse_amount(text).is_some()
    }

    pub(super) fn is_placeholder(&self) -> bool {
        PLACEHOLDERS.iter().any(|placeholder| self.text.eq_ignore_ascii_case(placeholder))
    }

    pub(super) fn count_words(&self) -> usize {
        self.text.split_whitespace().count()
    }

    /// Whether it and `other` look like two of a series: `INV-7` and `INV-12`, `AB123` and `XY456`,
    /// two long ids of one length, or `a.pdf` and `example.org`.
    pub(super) fn has_same_pattern(&self, other: &Cell) -> bool {
        let [left, right] = [self.text, other.text].map(str::as_bytes);
        let is_non_digit = |byte: &&u8| !byte.is_ascii_digit();
        let digit_count = left.iter().filter(|byte| byte.is_ascii_digit()).count();
        let has_same_letters =
            left.iter().filter(is_non_digit).eq(right.iter().filter(is_non_digit));
        let has_same_digit_positions =
            left.iter().map(u8::is_ascii_digit).eq(right.iter().map(u8::is_ascii_digit));
        let has_same_prefix =
            self.text.find(['_', '-']).is_some_and(|offset| right.starts_with(&left[..=offset]));
        let is_dotted_name = |cell: &Cell| {
            cell.text.trim_matches('.').contains('.')
                && !cell.text.contains(' ')
                && !cell.is_typed_value()
        };
        (digit_count >= 1 && has_same_letters)
            || (digit_count >= 2 && has_same_digit_positions)
            || (left.len() == right.len()
                && (digit_count >= 5 || (has_same_prefix && left.len() >= 12)))
            || (is_dotted_name(self) && is_dotted_name(other))
    }
}

impl Row {
    pub(super) fn has_typed_value(&self) -> bool {
        self.iter_cells().any(|cell| cell.is_typed_value())
    }

    /// Whether its first word is `Note`, `Source` or the like.
    pub(super) fn has_note_label(&self) -> bool {
        let prefix = self.get_label().split([':', '：', ' ']).next().unwrap_or_default();
        prefix.len() < 16 && NOTE_LABELS.contains(&&*prefix.trim().to_lowercase())
    }

    /// Whether it begins as a note does: with `Note:` or the like, or with a mark such as `*` or
    /// `(a)`.
    pub(super) fn has_note_marker(&self) -> bool {
        let label = self.get_label();
        let has_mark = label.split_once(' ').is_some_and(|(mark, _)| {
            mark.starts_with(['*', '#', '†', '©', '※', '¹', '²', '³'])
                || (mark.len() <= 4 && mark.ends_with([')', ']']))
        });
        let is_row_count = label.starts_with('(') && label.ends_with(')') && label.contains(" row");
        has_mark || is_row_count || (label.contains([':', '：']) && self.has_note_label())
    }

    /// Whether it is a drawn line, such as `---|---`, or a Markdown code fence.
    pub(super) fn is_decoration(&self) -> bool {
        let is_line = |cell: Cell| {
            cell.text.len() >= 3 && cell.text.bytes().all(|byte| b"-=_+: ".contains(&byte))
        };
        self.iter_cells().all(is_line)
            || (self.count_cells() == 1 && self.get_label().starts_with("```"))
    }
}
