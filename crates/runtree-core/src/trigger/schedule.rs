//! When a trigger may fire: its working days, and the occurrences of its cron expression.

use std::iter;

use croner::Cron;
use jiff::{Timestamp, ZonedDateTime, civil::Date, tz::TimeZone};

use super::{Day, Trigger, cron::parse_cron, find_time_zone};
use crate::types::{Code, Millis, Problem};

/// A schedule is treated as exhausted after this many consecutive occurrences that fall in distinct
/// non-working periods, so that the search terminates.
const MAX_SKIPPED_OCCURRENCES: usize = 2_000;

/// A trigger's business-day calendar and, if it has one, its parsed cron expression.
pub struct Schedule {
    time_zone: TimeZone,
    weekend: Vec<Day>,
    /// Sorted, for binary search.
    non_working_days: Vec<Date>,
    cron: Option<Cron>,
}

fn to_unix_millis(timestamp: Timestamp) -> Millis {
    timestamp.as_millisecond().max(0) as Millis
}

impl Schedule {
    pub fn new(trigger: &Trigger) -> Result<Self, Problem> {
        let build_error = |message: String| Code::InvalidSetting.with_message(message);
        if Day::ALL.iter().all(|day| trigger.weekend.contains(day)) {
            return Err(build_error(
                "`weekend` has all seven days, which leaves no working day".into(),
            ));
        }
        let mut non_working_days = trigger.non_working_days.clone();
        non_working_days.sort_unstable();
        Ok(Self {
            time_zone: find_time_zone(&trigger.timezone).map_err(build_error)?,
            weekend: trigger.weekend.clone(),
            non_working_days,
            cron: trigger.cron.as_deref().map(parse_cron).transpose().map_err(build_error)?,
        })
    }

    /// Converts `time` to the trigger's time zone.
    pub fn to_local_time(&self, time: Millis) -> ZonedDateTime {
        let timestamp = Timestamp::from_millisecond(time as i64).unwrap_or(Timestamp::MAX);
        timestamp.to_zoned_datetime(self.time_zone.clone())
    }

    fn is_working_time(&self, time: Millis) -> bool {
        let date = self.to_local_time(time).date();
        let day = Day::ALL[date.weekday().to_monday_zero_offset() as usize];
        !self.weekend.contains(&day) && self.non_working_days.binary_search(&date).is_err()
    }

    /// Finds the end of the local day that contains `time`. Because of daylight saving time, that
    /// need not be midnight.
    pub fn find_end_of_day(&self, time: Millis) -> Option<Millis> {
        let tomorrow = self.to_local_time(time).date().tomorrow().ok()?;
        let midnight = self.time_zone.to_ambiguous_timestamp(tomorrow.into());
        // If clocks go back just after midnight, the next day begins twice.
        [midnight.compatible(), midnight.later()]
            .into_iter()
            .flatten()
            .map(to_unix_millis)
            .find(|end_of_day| *end_of_day > time)
    }

    /// Returns `time` if it is on a working day, and otherwise the start of the next working day.
    pub fn find_next_working_time(&self, mut time: Millis) -> Option<Millis> {
        while !self.is_working_time(time) {
            time = self.find_end_of_day(time)?;
        }
        Some(time)
    }

    /// Finds the first occurrence that is later than `after` and on a working day.
    pub fn find_next_occurrence(&self, mut after: Millis) -> Option<Millis> {
        let cron = self.cron.as_ref()?;
        for _ in 0..MAX_SKIPPED_OCCURRENCES {
            let whole_second = self.to_local_time(after - after % 1_000);
            let occurrence = cron.find_next_occurrence(&whole_second, false).ok()?;
            let occurrence = to_unix_millis(occurrence.timestamp());
            if self.is_working_time(occurrence) {
                return Some(occurrence);
            }
            after = self.find_next_working_time(occurrence)? - 1;
        }
        None
    }

    /// Iterates over the occurrences on working days that are later than `after` and not later than
    /// `until`.
    pub fn iter_occurrences(&self, after: Millis, until: Millis) -> impl Iterator<Item = Millis> {
        let first = self.find_next_occurrence(after);
        iter::successors(first, |previous| self.find_next_occurrence(*previous))
            .take_while(move |occurrence| *occurrence <= until)
    }

    /// Finds the last of [`Schedule::iter_occurrences`] by binary search.
    pub fn find_last_occurrence(&self, after: Millis, until: Millis) -> Option<Millis> {
        let mut latest_found = self.iter_occurrences(after, until).next()?;
        // No occurrence in the range is later than this.
        let mut upper_bound = until;
        while latest_found < upper_bound {
            let midpoint = latest_found.midpoint(upper_bound);
            match self.iter_occurrences(midpoint, until).next() {
                Some(occurrence) => latest_found = occurrence,
                None => upper_bound = midpoint,
            }
        }
        Some(latest_found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::Json;

    fn build_schedule(cron: &str, zone: &str, weekend: &[Day], holidays: &[&str]) -> Schedule {
        let holidays: Vec<_> = holidays.iter().map(|date| date.parse().unwrap()).collect();
        let trigger = Trigger::new("t", "a").cron(cron, Json::null());
        Schedule::new(&trigger.calendar(zone, weekend, &holidays)).unwrap()
    }

    fn parse_time(text: &str) -> Millis {
        to_unix_millis(text.parse().unwrap())
    }

    #[test]
    fn next_working_time_is_the_first_instant_of_a_working_day() {
        for (zone, holiday, arrival, expected) in [
            ("Asia/Kolkata", "2027-01-26", "2027-01-25T18:29:59Z", "2027-01-25T18:29:59Z"),
            ("Asia/Kolkata", "2027-01-26", "2027-01-25T18:30:00Z", "2027-01-27T00:00+05:30"),
            // The next day has no midnight; the holiday has 25 hours; the next day has two
            // midnights.
            ("America/Santiago", "2023-09-02", "2023-09-02T12:00Z", "2023-09-03T01:00-03:00"),
            ("America/Santiago", "2023-04-01", "2023-04-01T23:30-03:00", "2023-04-02T00:00-04:00"),
            ("America/Havana", "2023-11-04", "2023-11-04T12:00Z", "2023-11-05T00:00-04:00"),
            ("America/St_Johns", "2006-10-28", "2006-10-28T23:30-03:30", "2006-10-29T00:00-03:30"),
            ("Pacific/Apia", "2011-12-29", "2011-12-29T12:00-10:00", "2011-12-31T00:00+14:00"),
        ] {
            let actual = build_schedule("* * * * *", zone, &[], &[holiday])
                .find_next_working_time(parse_time(arrival));
            assert_eq!(actual, Some(parse_time(expected)), "{zone} at {arrival}");
        }
        let long_weekend = build_schedule(
            "* * * * *",
            "UTC",
            &[Day::Sat, Day::Sun],
            &["2027-01-04", "2027-01-01"],
        );
        assert_eq!(
            long_weekend.find_next_working_time(parse_time("2027-01-01T09:00Z")),
            Some(parse_time("2027-01-05T00:00Z"))
        );
    }

    #[test]
    fn fixed_time_fires_once_and_interval_stays_regular_across_dst_changes() {
        let spring = parse_time("2027-03-28T00:00Z");
        let autumn = parse_time("2027-10-31T00:00Z");
        for (cron, start, minutes) in [
            ("30 2 * * *", spring, &[60][..]),
            ("30 2 * * *", autumn, &[30]),
            ("30 2,14 * * *", autumn, &[30]),
            ("30 23-2 * * *", autumn, &[30]),
            ("30 * * * *", spring, &[30, 90, 150]),
            ("30 * * * *", autumn, &[30, 90, 150]),
        ] {
            let schedule = build_schedule(cron, "Europe/Berlin", &[], &[]);
            let end = start + 180 * 60_000;
            let times: Vec<_> = minutes.iter().map(|minute| start + minute * 60_000).collect();
            // The result must not depend on where the search starts.
            for from in (start - 1..end).step_by(299_999) {
                let expected: Vec<_> = times.iter().copied().filter(|time| *time > from).collect();
                assert_eq!(
                    Vec::from_iter(schedule.iter_occurrences(from, end)),
                    expected,
                    "{cron} from {from}"
                );
                assert_eq!(schedule.find_last_occurrence(from, end), expected.last().copied());
            }
        }
    }

    #[test]
    fn schedule_skips_non_working_days() {
        let every_second =
            build_schedule("* * * * * *", "UTC", &[Day::Sat, Day::Sun], &["2027-01-04"]);
        let last_occurrence = parse_time("2027-01-01T23:59:59Z");
        let holiday = parse_time("2027-01-04T12:00Z");
        assert_eq!(
            every_second.find_next_occurrence(last_occurrence),
            Some(parse_time("2027-01-05T00:00Z"))
        );
        assert_eq!(every_second.find_last_occurrence(0, holiday), Some(last_occurrence));
        assert_eq!(
            build_schedule("0 6 * * sun", "UTC", &[Day::Sun], &[])
                .find_next_occurrence(last_occurrence),
            None
        );
    }
}
