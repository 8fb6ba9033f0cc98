//! iCalendar files of non-working days.

use runtree_formats::calendar::{Calendar, CalendarOptions};

use crate::calendars::read_dates;

/// Each of `events` is a space-separated list of properties.
fn build_calendar(events: &[&str]) -> String {
    let format_event =
        |event: &&str| format!("BEGIN:VEVENT\r\n{}\r\nEND:VEVENT\r\n", event.replace(' ', "\r\n"));
    let events: String = events.iter().map(format_event).collect();
    format!("BEGIN:VCALENDAR\r\nVERSION:2.0\r\n{events}END:VCALENDAR\r\n")
}

#[test]
fn all_day_events_expand_to_their_dates() {
    for (event, expected) in [
        ("DTSTART;VALUE=DATE:20271225", "2027-12-25"),
        ("DTSTART:20271225 DTEND:20271225", "2027-12-25"),
        (
            "DTSTART;TZID=America/New_York:20270105T000000 DURATION:P1D RRULE:FREQ=DAILY;UNTIL=20270107T045959Z",
            "2027-01-05 2027-01-06",
        ),
        (
            "DTSTART;TZID=Europe/Berlin:20270108T000000 DURATION:P1D RRULE:FREQ=WEEKLY;UNTIL=20270121T230000Z EXDATE:20270114T230000Z",
            "2027-01-08 2027-01-22",
        ),
        ("DTSTART;VALUE=DATE:20271225 DTEND;VALUE=DATE:20271226", "2027-12-25"),
        ("DTSTART;VALUE=DATE:20271231 DTEND;VALUE=DATE:20280102", "2027-12-31 2028-01-01"),
        ("DTSTART;VALUE=DATE:20271225 DURATION:P2D", "2027-12-25 2027-12-26"),
        (
            "DTSTART;TZID=Europe/Paris:20271225T000000 DTEND;TZID=Europe/Paris:20271226T000000",
            "2027-12-25",
        ),
        ("DTSTART:20271225T000000 DTEND:20271225T235959", "2027-12-25"),
        (
            "DTSTART;VALUE=DATE:20271225 RRULE:FREQ=YEARLY;COUNT=3 EXDATE;VALUE=DATE:20281225",
            "2027-12-25 2029-12-25",
        ),
        (
            "DTSTART;VALUE=DATE:20270531 RRULE:FREQ=YEARLY;UNTIL=20280529;BYMONTH=5;BYDAY=-1MO",
            "2027-05-31 2028-05-29",
        ),
        ("DTSTART;VALUE=DATE:20981225 RRULE:FREQ=YEARLY", "2098-12-25 2099-12-25"),
        (
            "DTSTART;VALUE=DATE:20270326 RDATE;VALUE=DATE:20280414,20290330",
            "2027-03-26 2028-04-14 2029-03-30",
        ),
        ("DTSTART;VALUE=DATE:20271225 BEGIN:VALARM DURATION:P3D END:VALARM", "2027-12-25"),
    ] {
        let file = build_calendar(&[event]);
        assert_eq!(read_dates(&file), expected, "{event}");
        assert_eq!(
            read_dates(format!("\u{feff}\n{}", file.replace("\r\n", "\n").trim())),
            expected,
            "{event}"
        );
    }
}

#[test]
fn moved_cancelled_and_timed_events_are_excluded() {
    let file = build_calendar(&[
        "UID:a SUMMARY:Christ\r\n\tmas DTSTART;VALUE=DATE:20271225 RRULE:FREQ=YEARLY;COUNT=2",
        "UID:a SUMMARY:Observed RECURRENCE-ID;VALUE=DATE:20271225 DTSTART;VALUE=DATE:20271227",
        "SUMMARY:Outing STATUS:CANCELLED DTSTART;VALUE=DATE:20270601",
        "SUMMARY:Meeting DTSTART:20270602T090000Z DTEND:20270602T100000Z",
    ]);
    let calendar = Calendar::read(file.as_bytes(), &CalendarOptions::default()).unwrap();
    let days: Vec<_> =
        calendar.days.iter().map(|day| format!("{} {}", day.date, day.name)).collect();
    assert_eq!(days, ["2027-12-27 Observed", "2028-12-25 Christmas"]);
    assert!(calendar.notes[0].contains("Outing") && calendar.notes[1].contains("Meeting"));
}

#[test]
fn an_invalid_calendar_is_rejected_with_the_cause() {
    let valid = build_calendar(&["DTSTART:20271225"]);
    for (file, cause) in [
        (valid.replace("END:VCALENDAR", ""), "line 1: this BEGIN has no END"),
        (format!("BEGIN:VCALENDAR\n{}", "BEGIN:X\n".repeat(100_000)), "nest deeper"),
        (
            build_calendar(&["SUMMARY:A DTSTART:20270231"]),
            "the event \"A\": \"20270231\" is not a date",
        ),
        (build_calendar(&["DTSTART:20271225 DTEND:20271201"]), "ends before it begins"),
        (build_calendar(&["DTSTART:20271225 RRULE:FREQ=OFTEN"]), "is invalid"),
        (build_calendar(&["DTSTART:20271225 RRULE:FREQ=DAILY"]), "limit of 10000 dates"),
        (build_calendar(&["DTSTART:20271225T090000Z"]), "no all-day events"),
        (
            valid.replace(
                "END:VCALENDAR",
                "BEGIN:VEVENT\r\nDTSTART:20270101\r\nEND:VTODO\r\nEND:VCALENDAR",
            ),
            "not valid iCalendar",
        ),
    ] {
        assert!(read_dates(&file).contains(cause), "{cause}: {}", read_dates(&file));
    }
}
