//! Finds a time zone by its IANA name, with the same result on every machine.

use std::sync::LazyLock;

use jiff::tz::{TimeZone, TimeZoneDatabase};

use crate::types::format_suggestion;

static BUNDLED_DATABASE: LazyLock<TimeZoneDatabase> = LazyLock::new(TimeZoneDatabase::bundled);
/// Lets an operator use rules that are newer than the bundled ones.
static TZDIR_DATABASE: LazyLock<Option<TimeZoneDatabase>> =
    LazyLock::new(|| TimeZoneDatabase::from_dir(std::env::var_os("TZDIR")?).ok());

/// The zone that a trigger with this `timezone` uses, or an error with a suggestion.
///
/// Only a name in the bundled database is accepted, which excludes the host's `localtime`.
pub fn find_time_zone(name: &str) -> Result<TimeZone, String> {
    match BUNDLED_DATABASE.get(name) {
        Ok(zone) if !zone.is_unknown() => {
            Ok(TZDIR_DATABASE.as_ref().and_then(|database| database.get(name).ok()).unwrap_or(zone))
        }
        _ => Err(format!("unknown time zone `{name}`{}", suggest_time_zone(name))),
    }
}

fn suggest_time_zone(name: &str) -> String {
    if let Some(suggestion) = suggest_fixed_offset(name) {
        return suggestion;
    }
    let known_names: Vec<_> = BUNDLED_DATABASE.available().collect();
    // Names with digits are excluded: the nearest could be an offset with the opposite sign.
    let mut candidates = known_names
        .iter()
        .map(|name| name.as_str())
        .filter(|name| !name.contains(char::is_numeric));
    let suffix = format!("/{}", name.trim().to_lowercase().replace(' ', "_"));
    if name.contains('/') && !name.contains(char::is_numeric) {
        format_suggestion(name, candidates)
    } else if let Some(full_name) =
        candidates.find(|candidate| candidate.to_lowercase().ends_with(&suffix))
    {
        format_suggestion(name, [full_name])
    } else {
        "; give an IANA name such as Asia/Kolkata".into()
    }
}

/// For a whole number of hours, written as `GMT+8`, `UTC-05:00` or `+0800`.
fn suggest_fixed_offset(name: &str) -> Option<String> {
    let name = name.to_uppercase().replace(' ', "").replace('−', "-");
    let offset =
        name.trim_start_matches("ETC/").trim_start_matches("GMT").trim_start_matches("UTC");
    let without_minutes = offset
        .strip_suffix(":00")
        .or_else(|| offset.strip_suffix("00").filter(|_| offset.len() > 3));
    let hours: i8 = without_minutes
        .unwrap_or(offset)
        .parse()
        .ok()
        .filter(|_| offset.starts_with(['+', '-']))?;
    match hours {
        0 => Some("; write `UTC`".into()),
        -12..=14 => Some(format!(
            "; give a city's zone such as Asia/Singapore, or for UTC{hours:+} all year write \
             `Etc/GMT{:+}`, whose sign is inverted",
            -hours
        )),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unknown_name_is_rejected_with_a_correct_suggestion() {
        for (name, expected) in [
            ("Kolkata", "`Asia/Kolkata`"),
            ("New York", "`America/New_York`"),
            ("Europe/Berln", "`Europe/Berlin`"),
            ("GMT+8", "`Etc/GMT-8`"),
            ("utc +08:00", "`Etc/GMT-8`"),
            ("Etc/UTC+8", "`Etc/GMT-8`"),
            ("-0500", "`Etc/GMT+5`"),
            ("GMT+10", "`Etc/GMT-10`"),
            ("UTC+00", "`UTC`"),
            ("GMT+5:30", "give an IANA name"),
            ("localtime", "give an IANA name"),
            ("posixrules", "give an IANA name"),
        ] {
            let message = find_time_zone(name).unwrap_err();
            assert!(message.contains(expected), "{message}");
        }
    }

    #[test]
    fn older_names_and_suggested_offsets_have_the_expected_offset() {
        for (name, expected) in
            [("Asia/Calcutta", "+05:30"), ("US/Hawaii", "-10"), ("Etc/GMT-8", "+08")]
        {
            let instant = "2027-01-01T00:00Z".parse().unwrap();
            assert_eq!(find_time_zone(name).unwrap().to_offset(instant).to_string(), expected);
        }
    }
}
