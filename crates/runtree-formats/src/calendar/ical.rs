//! Reads the all-day events of an iCalendar (RFC 5545) file.

use std::collections::HashSet;

use icalendar::parser::{Component, Property, read_calendar_simple, unfold};
use jiff::{
    Span, Timestamp,
    civil::{Date, date},
};
use rrule::RRuleSet;
use runtree_core::{Code, Problem, Trigger, find_time_zone};

use super::DayRange;
use crate::{Result, create_input_error, text::Line};

/// The parser recurses for each level. A calendar has three: the calendar, an event and an alarm.
const MAX_NESTING_DEPTH: usize = 8;
/// A recurring event with no end is read through this day.
const LAST_RECURRENCE_DATE: Date = date(2099, 12, 31);
/// Bounds the expansion of all events. It exceeds the limit on dates because occurrences can
/// overlap.
const MAX_OCCURRENCE_COUNT: usize = 10 * Trigger::MAX_NON_WORKING_DAYS;

pub(super) fn is_icalendar(lines: &[Line]) -> bool {
    let first_line = lines.iter().map(|line| line.text.trim()).find(|text| !text.is_empty());
    first_line.is_some_and(|text| text.eq_ignore_ascii_case("BEGIN:VCALENDAR"))
}

pub(super) fn read_events(lines: &[Line], notes: &mut Vec<String>) -> Result<Vec<DayRange>> {
    let text = unfold(&join_lines(lines)?);
    let calendars = read_calendar_simple(&text).map_err(|error| {
        let line = error.input.trim_start().lines().next().unwrap_or_default();
        create_input_error(format!(
            "the file is not valid iCalendar at {:?}",
            line.chars().take(80).collect::<String>()
        ))
    })?;
    let components = calendars.iter().flat_map(|calendar| &calendar.components);
    let events: Vec<_> = components
        .filter(|component| is_keyword(component.name.as_str(), "VEVENT"))
        .map(Event)
        .collect();
    // An event with a RECURRENCE-ID replaces that occurrence of the event with the same UID.
    let replaced_occurrences: HashSet<_> = events
        .iter()
        .filter_map(|event| {
            let uid = event.get_value("UID")?;
            let date = event.parse_local_date(event.get_value("RECURRENCE-ID")?).ok()?;
            Some((uid, date))
        })
        .collect();

    let mut ranges = Vec::new();
    let mut occurrence_count = 0;
    for event in &events {
        let name = event.get_value("SUMMARY").unwrap_or_default();
        let location = format!("the event {name:?}");
        let add_location = |error: Problem| error.with_context(&location);
        if event.get_value("STATUS").is_some_and(|status| is_keyword(status, "CANCELLED")) {
            notes.push(format!("{location} is cancelled, and is skipped"));
            continue;
        }
        let Some((start, length)) = event.read_days().map_err(add_location)? else {
            notes.push(format!("{location} is not an all-day event, and is skipped"));
            continue;
        };
        let uid = event.get_value("UID").filter(|_| event.get_value("RECURRENCE-ID").is_none());
        let occurrences = event.list_occurrences(start).map_err(add_location)?;
        occurrence_count += occurrences.len();
        if occurrence_count > MAX_OCCURRENCE_COUNT {
            return Err(Code::OverLimit.with_message(format!(
                "the events exceed the limit of {MAX_OCCURRENCE_COUNT} occurrences"
            )));
        }
        let excluded_dates: HashSet<_> =
            event.list_dates("EXDATE").collect::<Result<_>>().map_err(add_location)?;
        for first in occurrences {
            let is_replaced = uid.is_some_and(|uid| replaced_occurrences.contains(&(uid, first)));
            if !is_replaced && !excluded_dates.contains(&first) {
                let last = first.saturating_add(length);
                ranges.push(DayRange {
                    first,
                    last,
                    name: name.into(),
                    location: location.clone(),
                });
            }
        }
    }
    if ranges.is_empty() {
        return Err(create_input_error("the file has no all-day events"));
    }
    Ok(ranges)
}

/// Joins the lines that are not empty, and checks that each BEGIN has its END.
fn join_lines(lines: &[Line]) -> Result<String> {
    let mut text = String::new();
    let mut open_line_numbers = Vec::new();
    for line in lines.iter().filter(|line| !line.text.trim().is_empty()) {
        match line.text.split_once(':') {
            Some((name, _)) if is_keyword(name, "BEGIN") => open_line_numbers.push(line.number),
            Some((name, _)) if is_keyword(name, "END") => drop(open_line_numbers.pop()),
            _ => {}
        }
        if open_line_numbers.len() > MAX_NESTING_DEPTH {
            return Err(create_input_error(format!(
                "line {}: components nest deeper than the limit of {MAX_NESTING_DEPTH}",
                line.number
            )));
        }
        text.push_str(line.text.trim_end_matches(['\r', '\n']));
        text.push_str("\r\n");
    }
    match open_line_numbers.last() {
        Some(number) => Err(create_input_error(format!("line {number}: this BEGIN has no END"))),
        None => Ok(text),
    }
}

/// Names and enumerated values are case-insensitive in iCalendar.
fn is_keyword(text: &str, keyword: &str) -> bool {
    text.eq_ignore_ascii_case(keyword)
}

/// The date of a DATE or DATE-TIME value.
fn parse_date(value: &str) -> Result<Date> {
    let date = value.trim().split('T').next().unwrap_or_default().parse();
    date.map_err(|_| create_input_error(format!("{value:?} is not a date such as 20271225")))
}

/// Whether a value has no time, or is midnight in local time.
fn is_start_of_day(value: &str) -> bool {
    value.split_once('T').is_none_or(|(_, time)| time == "000000")
}

struct Event<'a>(&'a Component<'a>);

impl<'a> Event<'a> {
    fn list_values(&self, name: &str) -> impl Iterator<Item = &'a str> {
        let is_match = move |property: &&Property| is_keyword(property.name.as_str(), name);
        self.0.properties.iter().filter(is_match).map(|property| property.val.as_str().trim())
    }

    fn get_value(&self, name: &str) -> Option<&'a str> {
        self.list_values(name).next()
    }

    fn list_dates(&self, name: &str) -> impl Iterator<Item = Result<Date>> {
        self.list_values(name)
            .flat_map(|value| value.split(','))
            .map(|value| self.parse_local_date(value))
    }

    /// Returns the TZID parameter of DTSTART.
    fn get_time_zone_name(&self) -> Option<&'a str> {
        let properties = &self.0.properties;
        let start =
            properties.iter().find(|property| is_keyword(property.name.as_str(), "DTSTART"))?;
        let parameter =
            start.params.iter().find(|parameter| is_keyword(parameter.key.as_str(), "TZID"))?;
        Some(parameter.val.as_ref()?.as_str().trim_matches('"'))
    }

    /// Returns the date of `value`. A UTC instant is converted to the time zone of DTSTART, if any.
    fn parse_local_date(&self, value: &str) -> Result<Date> {
        let zone_name = self.get_time_zone_name();
        let (Some(zone_name), Ok(instant)) = (zone_name, value.parse::<Timestamp>()) else {
            return parse_date(value);
        };
        let zone = find_time_zone(zone_name).map_err(|message| {
            create_input_error(format!("cannot determine the date of {value}: {message}"))
        })?;
        Ok(zone.to_datetime(instant).date())
    }

    fn has_outlook_all_day_flag(&self) -> bool {
        self.get_value("X-MICROSOFT-CDO-ALLDAYEVENT").is_some_and(|value| is_keyword(value, "TRUE"))
    }

    /// Returns the first day and the span from there to the last day, or `None` unless the event
    /// covers whole days.
    fn read_days(&self) -> Result<Option<(Date, Span)>> {
        let start_value =
            self.get_value("DTSTART").ok_or_else(|| create_input_error("it has no DTSTART"))?;
        let start = parse_date(start_value)?;
        let has_time = start_value.contains('T');
        let day_count = if let Some(end_value) = self.get_value("DTEND") {
            // DTEND is exclusive, but some programs end a day at its last minute.
            let day_count = (parse_date(end_value)? - start).get_days();
            if end_value.contains("T2359") {
                Some(day_count + 1)
            } else {
                is_start_of_day(end_value).then_some(day_count)
            }
        } else if let Some(duration) = self.get_value("DURATION") {
            let span: Span = duration.parse().map_err(|_| {
                create_input_error(format!("{duration:?} is not a duration such as P1D"))
            })?;
            let day_count = span.get_weeks() * 7 + span.get_days() + span.get_hours() / 24;
            (span.get_hours() % 24 == 0 && span.get_minutes() == 0).then_some(day_count)
        } else {
            Some(0)
        };
        match day_count {
            Some(..0) => Err(create_input_error("it ends before it begins")),
            Some(0) if has_time => Ok(None),
            Some(count) if is_start_of_day(start_value) => {
                let length = Span::new().try_days((count - 1).max(0));
                Ok(Some((start, length.map_err(|_| create_input_error("it lasts over a year"))?)))
            }
            _ if self.has_outlook_all_day_flag() => Err(create_input_error(
                "it is an all-day event whose dates depend on a time zone; export it with dates",
            )),
            _ => Ok(None),
        }
    }

    /// The first day of each occurrence, before EXDATE applies.
    fn list_occurrences(&self, start: Date) -> Result<Vec<Date>> {
        let mut occurrences = vec![start];
        for date in self.list_dates("RDATE") {
            occurrences.push(date?);
        }
        if let Some(rule) = self.get_value("RRULE") {
            occurrences.extend(self.expand_rule(start, rule)?);
            occurrences.dedup();
        }
        Ok(occurrences)
    }

    fn expand_rule(&self, start: Date, rule: &str) -> Result<Vec<Date>> {
        let create_error = |cause: &dyn std::fmt::Display| {
            create_input_error(format!("its RRULE {rule:?} {cause}"))
        };
        // `rrule` requires DTSTART and UNTIL as instants in one time zone.
        let start_text = start.strftime("%Y%m%d").to_string();
        let uppercase = rule.to_uppercase();
        let (until_parts, parts): (Vec<_>, Vec<_>) = uppercase
            .split(';')
            .filter(|part| !part.is_empty())
            .partition(|part| part.starts_with("UNTIL="));
        let until = until_parts
            .first()
            .map(|part| self.parse_local_date(&part["UNTIL=".len()..]))
            .transpose()?;
        let until =
            until.unwrap_or(Date::MAX).min(LAST_RECURRENCE_DATE).max(start).strftime("%Y%m%d");
        if ["HOUR", "MINUTE", "SECOND"].iter().any(|unit| uppercase.contains(unit)) {
            return Err(create_error(&"repeats within a day"));
        }
        let text = format!(
            "DTSTART:{start_text}T000000Z\nRRULE:{};UNTIL={until}T235959Z",
            parts.join(";")
        );
        let rules: RRuleSet =
            text.parse().map_err(|error| create_error(&format_args!("is invalid: {error}")))?;
        let instants = rules.all(Trigger::MAX_NON_WORKING_DAYS as u16 + 1).dates;
        if instants.is_empty() && until_parts.is_empty() {
            return Err(create_error(&"matches no date"));
        }
        instants.iter().map(|instant| parse_date(&instant.date_naive().to_string())).collect()
    }
}
