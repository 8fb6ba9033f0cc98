//! Parses dates in the numeric and textual formats that people type.

use jiff::civil::{Date, Weekday};

/// A calendar lists future days, so a two-digit year is read as this year or later if it can be.
/// That keeps 01/02/27 from being a date in 2001.
const MIN_PREFERRED_YEAR: i16 = 2020;
/// The maximum number of tokens in a date: `Monday the 1 st of March 2027`.
const MAX_DATE_TOKEN_COUNT: usize = 7;
/// A shorter prefix of a month's or a weekday's name is not accepted as its abbreviation.
const MIN_ABBREVIATION_BYTES: usize = 3;
/// For each month, its names in English, German, French, Spanish, Italian, Portuguese and Dutch.
const MONTH_NAMES: [&str; 12] = [
    "january januar jänner janvier enero gennaio janeiro januari",
    "february februar février febrero febbraio fevereiro februari",
    "march märz mrz mars marzo março maart mrt",
    "april avril abril aprile",
    "may mai mayo maggio maio mei",
    "june juni juin junio giugno junho",
    "july juli juillet julio luglio julho",
    "august août agosto augustus",
    "september septembre septiembre settembre setembro",
    "october oktober octobre octubre ottobre outubro",
    "november novembre noviembre novembro",
    "december dezember décembre diciembre dicembre dezembro",
];
/// For each weekday from Monday, its names in English, German, French and Spanish.
const WEEKDAY_NAMES: [&str; 7] = [
    "monday montag lundi lunes",
    "tuesday dienstag mardi martes",
    "wednesday mittwoch mercredi miércoles",
    "thursday donnerstag jeudi jueves",
    "friday freitag vendredi viernes",
    "saturday samstag samedi sábado",
    "sunday sonntag dimanche domingo",
];
/// Ordinal suffixes, prepositions and unit markers.
const IGNORED_TOKENS: [&str; 12] =
    ["st", "nd", "rd", "th", "er", "of", "the", "de", "del", "年", "月", "日"];

/// The date that a text denotes in each [`DateOrder`](super::DateOrder), indexed by discriminant.
/// An entry is `None` if the text is not a valid date in that order.
pub(super) type DateCandidates = [Option<Date>; 3];

pub(super) const NO_CANDIDATES: DateCandidates = [None; 3];

/// The parsed content of a cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CellValue {
    /// At least one candidate is `Some`.
    Date(DateCandidates),
    /// Content that is intended as a date and is not one, with the cause.
    InvalidDate(&'static str),
    Weekday(Weekday),
    /// A cell that the workbook stores as a time of day or a duration.
    Time,
    Other,
}

pub(super) fn is_month_name(word: &str) -> bool {
    find_name_index(&MONTH_NAMES, &word.to_lowercase()).is_some()
}

pub(super) fn parse_cell_value(text: &str) -> CellValue {
    let text = text.trim().to_lowercase();
    let value = parse_whole_text(&text);
    if value != CellValue::Other {
        return value;
    }
    // A comment in parentheses, such as `(observed)`, is ignored unless it contains a number.
    if let Some((date_text, comment)) =
        text.strip_suffix(')').and_then(|text| text.rsplit_once('('))
        && !comment.contains(char::is_numeric)
        && let CellValue::Date(candidates) = parse_whole_text(date_text)
    {
        return CellValue::Date(candidates);
    }
    if text.contains(char::is_numeric) && starts_with_date(&text) {
        return CellValue::InvalidDate("it has text after the date; move that to another column");
    }
    if ["tbd", "tba", "tbc", "?"].contains(&text.as_str()) {
        return CellValue::InvalidDate("enter the date, or remove the row");
    }
    CellValue::Other
}

fn starts_with_date(text: &str) -> bool {
    let tokens: Vec<_> = split_tokens(text).take(MAX_DATE_TOKEN_COUNT).collect();
    (3..=tokens.len())
        .any(|count| matches!(parse_whole_text(&tokens[..count].join(" ")), CellValue::Date(_)))
}

/// Parses lowercase `text`, every token of which must belong to the date.
fn parse_whole_text(text: &str) -> CellValue {
    let Some(text) = strip_time(text) else {
        return CellValue::InvalidDate("it is an instant, whose date depends on the time zone");
    };
    let mut numbers = Vec::new();
    let mut months = Vec::new();
    let mut weekday = None;
    for token in split_tokens(text).filter(|token| !IGNORED_TOKENS.contains(token)) {
        if token.starts_with(|character: char| character.is_ascii_digit()) {
            numbers.push(token);
        } else if let Some(index) = find_name_index(&MONTH_NAMES, token) {
            months.push((index + 1).to_string());
        } else if let Some(index) = find_name_index(&WEEKDAY_NAMES, token) {
            weekday = Weekday::from_monday_zero_offset(index as i8).ok();
        } else {
            return CellValue::Other;
        }
    }

    let mut candidates = match (&numbers[..], &months[..]) {
        ([], []) => return weekday.map_or(CellValue::Other, CellValue::Weekday),
        // YYYYMMDD.
        ([digits], [])
            if digits.len() == 8 && (digits.starts_with("19") || digits.starts_with("20")) =>
        {
            [build_date(&digits[..4], &digits[4..6], &digits[6..]); 3]
        }
        ([], _) | ([_], []) => return CellValue::Other,
        // Section headings, such as `January 2027` and `2027-28`.
        ([year], [_]) | ([year, _], []) if is_full_year(year) => return CellValue::Other,
        ([_], [_]) | ([_, _], []) => return CellValue::InvalidDate("it has no year"),
        ([year, day], [month]) if is_full_year(year) => [build_date(year, month, day); 3],
        ([day, year], [month]) => [build_date(year, month, day); 3],
        ([year, month, day], []) if is_full_year(year) => [build_date(year, month, day); 3],
        ([first, second, third], []) => build_numeric_candidates(first, second, third),
        _ => {
            return CellValue::InvalidDate(
                "it is not a single date; give each day a row, or use the columns From and To",
            );
        }
    };
    if candidates == NO_CANDIDATES {
        return CellValue::InvalidDate("there is no such date");
    }
    if let Some(weekday) = weekday {
        candidates = candidates.map(|date| date.filter(|date| date.weekday() == weekday));
        if candidates == NO_CANDIDATES {
            return CellValue::InvalidDate("that date falls on another day of the week");
        }
    }
    CellValue::Date(candidates)
}

/// Returns the index of the only entry of `names` that has a name beginning with `prefix`.
fn find_name_index(names: &[&str], prefix: &str) -> Option<usize> {
    if prefix.len() < MIN_ABBREVIATION_BYTES {
        return None;
    }
    let has_prefix = |index: &usize| names[*index].split(' ').any(|name| name.starts_with(prefix));
    let mut indexes = (0..names.len()).filter(has_prefix);
    let index = indexes.next()?;
    indexes.next().is_none().then_some(index)
}

/// Removes a trailing time of day from lowercase `text`. Returns `None` if the time has a zone and
/// is not midnight, because the date may then differ in the trigger's time zone.
fn strip_time(text: &str) -> Option<&str> {
    let Some((before_colon, after_colon)) = text.split_once(':') else { return Some(text) };
    let before_hour = before_colon.trim_end_matches(|character: char| character.is_ascii_digit());
    let hour = &before_colon[before_hour.len()..];
    if hour.is_empty() {
        return Some(text);
    }
    // ISO 8601 puts a `T` between the date and the time.
    let date = before_hour.trim_end_matches('t');
    let suffix = after_colon.trim_start_matches(|character: char| {
        character.is_ascii_digit() || ":. ".contains(character)
    });
    if ["", "am", "pm"].contains(&suffix) {
        return Some(date);
    }
    let is_time_zone = ["z", "utc", "gmt"].contains(&suffix) || suffix.starts_with(['+', '-']);
    if !is_time_zone {
        return Some(text);
    }
    let minutes_and_seconds = &after_colon[..after_colon.len() - suffix.len()];
    let mut digits = hour.chars().chain(minutes_and_seconds.chars()).filter(char::is_ascii_digit);
    let is_midnight = digits.all(|digit| digit == '0');
    is_midnight.then_some(date)
}

/// Splits `text` into runs of ASCII digits and runs of letters, so `1mar2027` has three tokens.
fn split_tokens(text: &str) -> impl Iterator<Item = &str> {
    text.split(|character: char| !character.is_alphanumeric()).flat_map(|mut rest| {
        std::iter::from_fn(move || {
            let is_number = rest.chars().next()?.is_ascii_digit();
            let boundary = rest.find(|character: char| character.is_ascii_digit() != is_number);
            let (token, remainder) = rest.split_at(boundary.unwrap_or(rest.len()));
            rest = remainder;
            Some(token)
        })
    })
}

fn is_full_year(digits: &str) -> bool {
    digits.len() == 4
}

/// Returns `None` unless the numbers form a date from 1800 to 2199. A two-digit `year` is in the
/// years 2000 to 2099.
fn build_date(year: &str, month: &str, day: &str) -> Option<Date> {
    let century = match year.len() {
        2 => 2000,
        4 => 0,
        _ => return None,
    };
    let year = century + year.parse::<i16>().ok()?;
    if !(1800..2200).contains(&year) {
        return None;
    }
    Date::new(year, month.parse().ok()?, day.parse().ok()?).ok()
}

/// Interprets three numbers in each order. Dates before `MIN_PREFERRED_YEAR` are dropped if a later
/// one remains.
fn build_numeric_candidates(first: &str, second: &str, third: &str) -> DateCandidates {
    let dmy = build_date(third, second, first);
    let mdy = build_date(third, first, second);
    let ymd = if is_full_year(third) { None } else { build_date(first, second, third) };
    let candidates = [dmy, mdy, ymd];
    let preferred = candidates.map(|date| date.filter(|date| date.year() >= MIN_PREFERRED_YEAR));
    if preferred == NO_CANDIDATES { candidates } else { preferred }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn common_formats_parse_to_the_same_date() {
        for text in [
            "2027-03-01",
            " 2027/3/1 ",
            "2027.03.01",
            "20270301",
            "2027-03-01T00:00:00Z",
            "2027-03-01 09:30",
            "1 March 2027",
            "01-MAR-27",
            "1Mar2027",
            "March 1st, 2027",
            "Monday, the 1st of March 2027",
            "Mon, Mar. 1 2027 12:00 AM",
            "1. März 2027",
            "1er mars 2027",
            "1 de marzo de 2027",
            "2027年3月1日",
            "2027-Mar-01",
            "1\u{a0}Mar\u{a0}2027",
        ] {
            let expected = CellValue::Date([Some(jiff::civil::date(2027, 3, 1)); 3]);
            assert_eq!(parse_cell_value(text), expected, "{text}");
        }
    }

    #[test]
    fn invalid_dates_are_distinguished_from_other_text() {
        for text in [
            "31/02/2027",
            "1 Jan",
            "25/12",
            "Tue 1 March 2027",
            "24-26 Dec 2027",
            "1/1/207",
            "2027-03-01T18:30Z",
        ] {
            std::assert_matches!(parse_cell_value(text), CellValue::InvalidDate(_), "{text}");
        }
        for text in
            ["", "7", "2027", "May Day", "March 2027", "2027-28", "10:30", "Note: 1 May 2027", "é:"]
        {
            assert_eq!(parse_cell_value(text), CellValue::Other, "{text}");
        }
    }
}
