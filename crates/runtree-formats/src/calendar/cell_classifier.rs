//! Classifies the text of a calendar's cell, to tell dates from headings, metadata and footnotes.

use std::ops::Range;

use super::{
    DateOrder,
    date_parser::{self, CellValue},
    sheets::{Cell, Cells},
};

/// Spreadsheet serial numbers of the dates from 1982 to 2119. A number in this range is probably a
/// date that has lost its format.
const SERIAL_DATE_RANGE: Range<f64> = 30_000.0..80_000.0;
/// Words in the heading of a date column.
const DATE_WORDS: [&str; 8] = ["date", "dates", "datum", "fecha", "data", "day", "日付", "日期"];
/// Words in the heading of a range's start column.
pub(super) const START_WORDS: [&str; 17] = [
    "from",
    "start",
    "starts",
    "begin",
    "first",
    "von",
    "beginn",
    "anfang",
    "desde",
    "inicio",
    "início",
    "inizio",
    "début",
    "debut",
    "van",
    "開始日",
    "开始日期",
];
/// Words in the heading of a range's end column.
pub(super) const END_WORDS: [&str; 18] = [
    "to",
    "end",
    "ends",
    "until",
    "till",
    "through",
    "last",
    "finish",
    "bis",
    "ende",
    "hasta",
    "fin",
    "fim",
    "fine",
    "tot",
    "einde",
    "終了日",
    "结束日期",
];
/// Words in the heading of a column that has a number of days.
pub(super) const DURATION_WORDS: [&str; 3] = ["days", "duration", "length"];
/// Words that begin a footnote or a total.
const NOTE_WORDS: [&str; 15] = [
    "note", "notes", "source", "sources", "total", "updated", "nb", "quelle", "hinweis", "fuente",
    "fonte", "nota", "bron", "出典", "来源",
];
/// Words that label the date of the file itself.
const METADATA_WORDS: [&str; 14] = [
    "approved",
    "published",
    "reviewed",
    "updated",
    "update",
    "issued",
    "issue",
    "printed",
    "generated",
    "revised",
    "created",
    "exported",
    "modified",
    "stand",
];
/// Words that may accompany `METADATA_WORDS`, as in `Last updated on`.
const METADATA_QUALIFIERS: [&str; 5] = ["last", "on", "at", "date", "of"];

/// Whether `cells` are a label and the date of the file itself, such as `Approved on,2027-01-12`.
pub(super) fn is_metadata_row(cells: &Cells) -> bool {
    let cells: Vec<_> = cells.values().collect();
    let [label, value] = cells[..] else { return false };
    if !value.is_date() {
        return false;
    }
    let words = label.split_words();
    let is_metadata_label = label.has_any_word(&METADATA_WORDS)
        && words.iter().all(|word| {
            METADATA_WORDS.contains(&word.as_str()) || METADATA_QUALIFIERS.contains(&word.as_str())
        });
    let is_note = label.has_label_prefix() && label.starts_with_note_word();
    // Such as `List as of` or `Correct as at`.
    let is_as_of_label = matches!(&words[..], [.., word, _] if word == "as");
    is_metadata_label || is_note || is_as_of_label
}

/// Splits a lowercase word such as `startdate` or `dateto` into its range word and its date word.
fn split_compound_word(word: &str) -> Option<[&str; 2]> {
    DATE_WORDS.into_iter().find_map(|date_word| {
        let rest = word.strip_suffix(date_word).or_else(|| word.strip_prefix(date_word))?;
        (START_WORDS.contains(&rest) || END_WORDS.contains(&rest)).then_some([rest, date_word])
    })
}

impl Cell {
    pub fn is_date(&self) -> bool {
        matches!(self.value, CellValue::Date(_))
    }

    /// Parses the text as a finite number. A row number may end in `.` or `)`.
    pub fn parse_number(&self) -> Option<f64> {
        let number: f64 = self.text.trim_end_matches(['.', ')']).parse().ok()?;
        number.is_finite().then_some(number)
    }

    /// Parses the number at the start of a duration such as `7` or `3 days`.
    pub fn parse_day_count(&self) -> Option<u32> {
        if self.value != CellValue::Other {
            return None;
        }
        self.split_words().first()?.parse().ok()
    }

    /// Parses the order that a heading such as `Date (DD/MM/YYYY)` states.
    pub fn parse_date_order(&self) -> Option<DateOrder> {
        let letters = self.split_words().concat();
        [("ddmmyy", DateOrder::Dmy), ("mmddyy", DateOrder::Mdy), ("yymmdd", DateOrder::Ymd)]
            .into_iter()
            .find_map(|(pattern, order)| letters.contains(pattern).then_some(order))
    }

    /// Whether the text contains a number from 2000 to 2099.
    pub fn contains_year(&self) -> bool {
        self.text
            .split(|character: char| !character.is_ascii_digit())
            .any(|digits| digits.len() == 4 && digits.starts_with("20"))
    }

    /// Splits the text into lowercase words. `StartDate`, `start_date` and `STARTDATE` each give
    /// two.
    pub fn split_words(&self) -> Vec<String> {
        let mut spaced_text = String::new();
        for character in self.text.chars() {
            if character.is_uppercase() && spaced_text.ends_with(char::is_lowercase) {
                spaced_text.push(' ');
            }
            spaced_text.push(character);
        }
        let lowercase_text = spaced_text.to_lowercase();
        let mut words = Vec::new();
        for word in lowercase_text.split(|character: char| !character.is_alphanumeric()) {
            if let Some(parts) = split_compound_word(word) {
                words.extend(parts.map(String::from));
            } else if !word.is_empty() {
                words.push(word.into());
            }
        }
        words
    }

    pub fn has_any_word(&self, words: &[&str]) -> bool {
        self.split_words().iter().any(|word| words.contains(&word.as_str()))
    }

    fn starts_with_note_word(&self) -> bool {
        self.split_words().first().is_some_and(|word| NOTE_WORDS.contains(&word.as_str()))
    }

    /// Whether this heading names the end of the ranges whose start `start_heading` names.
    /// `Closure end` does so for `Closure start date`, and `Moved to` does not for `Date`.
    pub fn is_range_end_of(&self, start_heading: &Self) -> bool {
        let start_words = start_heading.split_words();
        let is_expected = |word: &String| {
            END_WORDS.contains(&word.as_str())
                || DATE_WORDS.contains(&word.as_str())
                || ["incl", "inclusive"].contains(&word.as_str())
                || start_words.contains(word)
        };
        self.has_any_word(&END_WORDS)
            && (start_heading.has_any_word(&START_WORDS) || start_heading.has_any_word(&DATE_WORDS))
            && self.split_words().iter().all(is_expected)
    }

    /// Whether the text is a time such as `00:00` or `12:00:00 AM`.
    pub fn is_midnight(&self) -> bool {
        let all_digits: String = self.text.chars().filter(char::is_ascii_digit).collect();
        let mut digits = all_digits.as_str();
        if self.has_any_word(&["am"]) {
            digits = digits.trim_start_matches("12");
        }
        self.text.contains(':') && digits.bytes().all(|digit| digit == b'0')
    }

    /// Whether the text begins with a label and a colon, as `Source: the ministry` and a URL do.
    pub fn has_label_prefix(&self) -> bool {
        self.text.split_once([':', '：']).is_some_and(|(label, _)| {
            label.split_whitespace().count() <= 3 && !label.contains(char::is_numeric)
        })
    }

    /// Whether the text is the heading of a date column. That excludes a title, which has a year,
    /// and a holiday's name such as `May Day`.
    pub fn is_date_heading(&self) -> bool {
        let has_start_word = self.has_any_word(&START_WORDS);
        let is_holiday_name = self.has_any_word(&["day"])
            && self.split_words().len() > 1
            && !self.has_any_word(&["working"])
            && !has_start_word;
        (self.has_any_word(&DATE_WORDS) || has_start_word)
            && !is_holiday_name
            && !self.contains_year()
    }

    /// Whether the text has a year and no other number, or is only a month's name.
    pub fn is_section_heading(&self) -> bool {
        let digit_count = self.text.chars().filter(char::is_ascii_digit).count();
        (self.contains_year() && digit_count == 4) || date_parser::is_month_name(&self.text)
    }

    /// Whether the text begins as a footnote, a total or a Markdown code fence does.
    pub fn has_note_marker(&self) -> bool {
        self.text.starts_with(['*', '#', '†', '©', '※', '`']) || self.starts_with_note_word()
    }

    /// If the cell is probably intended as a date and is not one, returns the cause.
    pub fn get_date_error(&self) -> Option<&'static str> {
        if let CellValue::InvalidDate(cause) = self.value {
            return Some(cause);
        }
        // Such as `#REF!` or `#N/A`.
        if self.text.starts_with('#') && self.text.len() > 3 && !self.text.contains(' ') {
            return Some("it is a formula error");
        }
        if self.parse_number().is_some_and(|number| SERIAL_DATE_RANGE.contains(&number)) {
            return Some("it is a plain number; give the cell a date format");
        }
        None
    }
}
