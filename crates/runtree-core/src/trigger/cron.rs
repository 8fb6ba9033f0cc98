//! The cron dialect. `croner` parses it. This module adds ranges that wrap around, and rejects
//! expressions that would not fire when their author expects.

use croner::{
    Cron,
    parser::{CronParser, FixedTimeRule, Year},
};

struct Field {
    name: &'static str,
    min: u32,
    max: u32,
    /// The names of the values from `min` on.
    value_names: &'static [&'static str],
}

const MONTH_NAMES: [&str; 12] =
    ["JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC"];
const WEEKDAY_NAMES: [&str; 7] = ["SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT"];
const FIELDS: [Field; 6] = [
    Field { name: "second", min: 0, max: 59, value_names: &[] },
    Field { name: "minute", min: 0, max: 59, value_names: &[] },
    Field { name: "hour", min: 0, max: 23, value_names: &[] },
    Field { name: "day-of-month", min: 1, max: 31, value_names: &[] },
    Field { name: "month", min: 1, max: 12, value_names: &MONTH_NAMES },
    Field { name: "day-of-week", min: 0, max: 6, value_names: &WEEKDAY_NAMES },
];

impl Field {
    fn count_values(&self) -> u32 {
        self.max - self.min + 1
    }

    fn parse_value(&self, text: &str) -> Option<u32> {
        match self.value_names.iter().position(|name| name.eq_ignore_ascii_case(text)) {
            Some(index) => Some(self.min + index as u32),
            None if text == "7" && self.value_names == WEEKDAY_NAMES => Some(7),
            None => text.parse().ok().filter(|value| (self.min..=self.max).contains(value)),
        }
    }

    /// Splits a range that wraps around, such as `22-4/2`, into two: `22-23/2,0-4/2`.
    fn split_wrapping_range(&self, entry: &str) -> Option<String> {
        let (range, step) = entry.split_once('/').unwrap_or((entry, "1"));
        let step: u32 = step.parse::<u16>().ok().filter(|step| *step > 0)?.into();
        let (start, end) = range.split_once('-')?;
        let start = self.parse_value(start)?;
        let end = self.parse_value(end)?;
        if start <= end {
            return None;
        }
        let next_value =
            start + (self.max + 1 - start).next_multiple_of(step) - self.count_values();
        let ranges =
            [(start, self.max), (next_value, end)].into_iter().filter(|(start, end)| start <= end);
        Some(
            ranges
                .map(|(start, end)| format!("{start}-{end}/{step}"))
                .collect::<Vec<_>>()
                .join(","),
        )
    }
}

/// The fields of an expression with `count` of them. A name such as `@daily` has none.
fn get_fields(count: usize) -> &'static [Field] {
    match count {
        5 => &FIELDS[1..],
        6 => &FIELDS,
        _ => &[],
    }
}

pub(super) fn parse_cron(expression: &str) -> Result<Cron, String> {
    let mut texts: Vec<_> = expression.split_whitespace().map(String::from).collect();
    for (field, text) in get_fields(texts.len()).iter().zip(&mut texts) {
        let list = text.trim_start_matches('+');
        let split_entry =
            |entry: &str| field.split_wrapping_range(entry).unwrap_or_else(|| entry.into());
        let entries: Vec<_> = list.split(',').map(split_entry).collect();
        *text = format!("{}{}", &text[..text.len() - list.len()], entries.join(","));
    }
    let parser = CronParser::builder()
        .year(Year::Disallowed)
        .sloppy_ranges(true)
        .fixed_time_rule(FixedTimeRule::NoWildcard)
        .build();
    parser.parse(&texts.join(" ")).map_err(|error| {
        let has_aws_form = texts.len() == 6 && (texts[2] == "?" || texts[4] == "?");
        let advice = if texts.len() == 7 || has_aws_form {
            "; remove the year, which is its last field"
        } else {
            ""
        };
        format!(
            "{expression:?} is not a cron expression: {}{advice}",
            error.to_string().trim_end_matches('.')
        )
    })
}

/// Rejects a valid expression that probably means something else to its author.
pub(super) fn check_cron_intent(expression: &str) -> Result<(), String> {
    let texts: Vec<_> = expression.split_whitespace().collect();
    let fields = get_fields(texts.len());
    for (index, (field, text)) in fields.iter().zip(&texts).enumerate() {
        let mut steps =
            text.split(',').filter_map(|entry| entry.split_once('/')?.1.parse::<u32>().ok());
        if let Some(step) = steps.find(|step| *step > field.count_values()) {
            let advice = match suggest_larger_unit(&texts, index, step) {
                Some(suggestion) => format!("write {suggestion:?}"),
                None => {
                    "list the times instead, in several triggers if one cannot hold them".into()
                }
            };
            return Err(format!(
                "in {expression:?} the step {step} is longer than the {} field, which starts again \
                 after {} values; {advice}",
                field.name,
                field.count_values()
            ));
        }
    }
    if let [start @ .., "?", month, weekdays] = &texts[..]
        && let Some(quartz_names) =
            replace_weekday_numbers(weekdays, 1).filter(|names| names != weekdays)
    {
        let format_with = |names: &str| format!("{} ? {month} {names}", start.join(" "));
        return Err(format!(
            "in {expression:?} the weekday numbers are ambiguous, because `?` comes from Quartz, \
             where Sunday is 1; write {:?} for Quartz's days, or {:?} if Sunday is 0",
            format_with(&quartz_names),
            format_with(&replace_weekday_numbers(weekdays, 0).unwrap_or_default())
        ));
    }
    Ok(())
}

/// The expression with `step`, which is in the time field at `index`, moved to a larger unit.
fn suggest_larger_unit(texts: &[&str], mut index: usize, mut step: u32) -> Option<String> {
    let fields = get_fields(texts.len());
    let mut texts: Vec<_> = texts.iter().map(ToString::to_string).collect();
    let start = texts[index].split_once('/')?.0.replace('*', "0");
    texts[index] = start.parse::<u32>().ok()?.to_string();
    loop {
        // Months differ in length, so no step in days equals one in months.
        let is_time_field = index + 3 < fields.len();
        if !is_time_field
            || !step.is_multiple_of(fields[index].count_values())
            || texts[index + 1] != "*"
        {
            return None;
        }
        step /= fields[index].count_values();
        index += 1;
        if step < fields[index].count_values() {
            texts[index] = if step == 1 { "*".into() } else { format!("*/{step}") };
            return Some(texts.join(" "));
        }
        texts[index] = "0".into();
    }
}

/// Replaces the weekday numbers in `text` with names. `None` if one is below `sunday_number`.
fn replace_weekday_numbers(text: &str, sunday_number: u32) -> Option<String> {
    let mut named = String::new();
    let mut is_operand = false;
    for character in text.chars() {
        match character.to_digit(10).filter(|_| !is_operand) {
            Some(number) => {
                named.push_str(WEEKDAY_NAMES[number.checked_sub(sunday_number)? as usize % 7])
            }
            None => named.push(character),
        }
        // The number after a slash is a step, and that after a hash is a week.
        is_operand = "/#".contains(character) || (is_operand && character != ',');
    }
    Some(named)
}

#[cfg(test)]
mod tests {
    use jiff::{Timestamp, tz::TimeZone};

    use super::*;

    /// The first times after 2027-01-01T00:00, which is a Friday.
    fn list_times(expression: &str, count: usize, format: &str) -> String {
        check_cron_intent(expression).unwrap();
        let cron = parse_cron(expression).unwrap();
        let mut time =
            "2027-01-01T00:00Z".parse::<Timestamp>().unwrap().to_zoned_datetime(TimeZone::UTC);
        let mut times = Vec::new();
        for _ in 0..count {
            time = cron.find_next_occurrence(&time, false).unwrap();
            times.push(time.strftime(format).to_string());
        }
        times.join(" ")
    }

    #[test]
    fn each_form_of_the_dialect_fires_at_its_times() {
        for (expression, format, expected) in [
            ("5/15 * * * *", "%H:%M", "00:05 00:20 00:35 00:50 01:05"),
            ("*/45 * * * *", "%H:%M", "00:45 01:00 01:45"),
            ("*/60 * * * *", "%H:%M", "01:00 02:00"),
            ("0 22-2 * * *", "%H", "01 02 22 23 00 01 02 22"),
            ("0 21-4/2 * * *", "%H", "01 03 21 23 01"),
            ("0 22-1/4,12 * * *", "%H", "12 22 12"),
            ("58-1 0 1 * * *", "%T", "01:00:00 01:00:01 01:00:58 01:00:59"),
            ("0 9 * * FRI-MON", "%a", "Fri Sat Sun Mon Fri"),
            ("0 9 * * fri-mon/2", "%a", "Fri Sun Fri"),
            ("0 9 * * 6-1", "%a", "Sat Sun Mon Sat"),
            ("0 9 * * 7-2", "%a", "Sun Mon Tue Sun"),
            ("0 9 * * 5-7", "%a", "Fri Sat Sun Fri"),
            ("0 9 * * SAT-SUN", "%a", "Sat Sun Sat"),
            ("0 9 * * 0", "%a", "Sun Sun"),
            ("0 0 9 * * 2-6", "%a", "Fri Sat Tue"),
            ("0 0 9 ? * MON-FRI", "%a", "Fri Mon Tue"),
            ("0 0 9 ? * 0-1", "%a", "Sun Mon Sun"),
            ("0 0 9 1/10 * ?", "%d", "01 11 21 31 01"),
            ("0 9 1 NOV-FEB *", "%b", "Jan Feb Nov Dec Jan"),
            ("0 9 30-2 * *", "%d", "01 02 30 31 01"),
            ("0 9 13 * FRI", "%d", "01 08 13 15"),
            ("0 9 13 * +FRI", "%F", "2027-08-13"),
            ("0 9 1-4 * +SAT-MON", "%d", "02 03 04 01"),
            ("0 9 L * *", "%F", "2027-01-31 2027-02-28"),
            ("0 9 LW * *", "%F", "2027-01-29 2027-02-26"),
            ("0 9 3W * *", "%F", "2027-01-04 2027-02-03"),
            ("0 9 * * FRI#2", "%F", "2027-01-08 2027-02-12"),
            ("0 0 9 ? * FRIL", "%F", "2027-01-29 2027-02-26"),
            ("@weekly", "%a%H", "Sun00"),
            ("@hourly", "%H:%M", "01:00"),
        ] {
            let count = expected.split(' ').count();
            assert_eq!(list_times(expression, count, format), expected, "{expression}");
        }
    }

    #[test]
    fn misleading_expression_is_rejected_with_a_suggestion() {
        for (expression, expected) in [
            ("*/120 * * * *", r#"write "0 */2 * * *""#),
            ("15/180 * * * MON", r#"write "15 */3 * * MON""#),
            ("*/1440 * * * *", r#"write "0 0 * * *""#),
            ("*/300 * * * * *", r#"write "0 */5 * * * *""#),
            ("*/7200 * * * * *", r#"write "0 0 */2 * * *""#),
            ("30 */48 * * *", r#"write "30 0 */2 * *""#),
            ("*/90 * * * *", "list the times"),
            ("0,5-59/70 * * * *", "step 70"),
            ("0 0 */62 * *", "list the times"),
            ("0 0 * * */14", "day-of-week"),
            (
                "0 0 9 ? * 2-6",
                r#"write "0 0 9 ? * MON-FRI" for Quartz's days, or "0 0 9 ? * TUE-SAT""#,
            ),
            ("0 0 9 ? * 6#3", r#""0 0 9 ? * FRI#3""#),
            ("0 0 9 ? * 6L", r#""0 0 9 ? * FRIL""#),
            ("0 9 ? * 1,7", r#""0 9 ? * SUN,SAT""#),
        ] {
            let message = check_cron_intent(expression).unwrap_err();
            assert!(message.contains(expected), "{message}");
        }
        for expression in ["0 0 9 ? * MON *", "0 9 ? * MON *", "0 9 * * ? *"] {
            assert!(parse_cron(expression).unwrap_err().contains("remove the year"));
        }
    }
}
