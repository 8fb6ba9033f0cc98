//! The calendar section of the trigger form: time zone, weekend and uploaded non-working days.

use axum::{body::Bytes, http::header, response::IntoResponse};
use jiff::{civil::Date, tz::TimeZoneDatabase};
use maud::{Html, html};
use runtree::{
    Code, Day, Problem,
    calendar::{self, Calendar, CalendarOptions, TableOptions},
};

use super::{
    components::{render_error_alert, render_option, render_sentence},
    form::{FormFields, render_text_input},
    format::format_count,
};

const XLSX_CONTENT_TYPE: &str = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet";
/// The maximum number of the parser's notes that the preview shows.
const MAX_NOTE_COUNT: usize = 50;
const PARSE_OPTION_FIELDS: [&str; 4] = ["date_order", "sheet", "date_column", "encoding"];

/// The values and labels of the options for `date_order`.
const DATE_ORDER_OPTIONS: [(&str, &str); 4] = [
    ("", "Detect from the file"),
    ("dmy", "Day, month, year"),
    ("mdy", "Month, day, year"),
    ("ymd", "Year, month, day"),
];

/// The calendar file of the current request.
pub(super) enum CalendarUpload {
    Absent,
    Parsed(Calendar),
    Invalid(Problem),
}

impl CalendarUpload {
    pub fn get_error(&self) -> Option<&Problem> {
        match self {
            Self::Invalid(error) => Some(error),
            Self::Absent | Self::Parsed(_) => None,
        }
    }
}

pub(super) async fn download_template() -> impl IntoResponse {
    let headers =
        [(header::CONTENT_TYPE, XLSX_CONTENT_TYPE), (header::CONTENT_DISPOSITION, "attachment")];
    (headers, calendar::build_template())
}

/// Parses `file` on a blocking thread, with the options in `fields`.
pub(super) async fn parse_calendar(file: Bytes, fields: &FormFields) -> Result<Calendar, Problem> {
    let mut table_options = TableOptions::default();
    table_options.sheet = fields.get("sheet").map(Into::into);
    table_options.encoding = fields.parse("encoding")?;
    let date_column = fields.get("date_column").map(Into::into);
    let options = CalendarOptions::new(fields.parse("date_order")?, date_column, table_options);
    tokio::task::spawn_blocking(move || Calendar::read(&file, &options))
        .await
        .map_err(|_| Code::InvalidInput.with_message("the parser terminated unexpectedly"))?
}

pub(super) fn render_calendar_fieldset(fields: &FormFields, upload: &CalendarUpload) -> Html {
    html! {
        fieldset {
            legend { "Calendar" }
            (render_time_zone_input(fields))
            p.actions role="group" aria-label="Weekend" {
                span.hint { "Weekend" }
                @for day in Day::ALL.iter().map(ToString::to_string) {
                    @let is_checked = fields.get_all("weekend").any(|value| value == day);
                    label.inline.weekday {
                        input type="checkbox" name="weekend" value=(day) checked[is_checked];
                        (day)
                    }
                }
            }
            label {
                "Non-working days"
                input type="file" name="calendar" accept=".xlsx,.xls,.ods,.csv,.ics";
            }
            p.hint {
                "A workbook or a CSV file with a column of dates, or an iCalendar file. "
                a href="/non-working-days.xlsx" { "Download the template" } "."
            }
            (render_parse_options(fields, upload))
            (render_preview(fields, upload))
        }
    }
}

fn render_time_zone_input(fields: &FormFields) -> Html {
    let selected_zone = fields.get_or_empty("timezone");
    html! {
        label {
            "Time zone"
            input name="timezone" list="time-zones" value=(selected_zone) placeholder="UTC";
        }
        datalist #time-zones {
            @for zone in TimeZoneDatabase::bundled().available() {
                // Suggest only names of the form Area/Location.
                @if zone.as_str().contains('/') { option value=(zone.as_str()) {} }
            }
        }
    }
}

fn render_parse_options(fields: &FormFields, upload: &CalendarUpload) -> Html {
    let has_parse_option = PARSE_OPTION_FIELDS.iter().any(|name| fields.has_value(name));
    html! {
        details open[has_parse_option || upload.get_error().is_some()] {
            summary { "Options for an ambiguous file" }
            div.columns {
                label {
                    "Date order"
                    select name="date_order" {
                        @for (value, label) in DATE_ORDER_OPTIONS {
                            (render_option(value, label, fields.get_or_empty("date_order")))
                        }
                    }
                }
                (render_text_input(fields, "sheet", "Sheet", "All"))
                (render_text_input(fields, "date_column", "Date column", "Detect from the file"))
                (render_text_input(fields, "encoding", "Encoding", "UTF-8"))
            }
        }
    }
}

/// Renders the non-working days that saving the form would store. They are in the hidden field
/// `dates`, and come from `upload` or from the existing trigger.
fn render_preview(fields: &FormFields, upload: &CalendarUpload) -> Html {
    let date_list = fields.get_or_empty("dates");
    let dates: Vec<Date> = date_list.split_whitespace().flat_map(str::parse).collect();
    let summary = html! { strong { (format_count(dates.len(), "non-working day")) } };
    html! {
        div #preview aria-live="polite" {
            input type="hidden" name="dates" value=(date_list);
            @match upload {
                CalendarUpload::Invalid(error) => {
                    (render_error_alert(Some(&error.clone().with_context("cannot parse the file"))))
                },
                CalendarUpload::Parsed(calendar) => {
                    p { (summary) " parsed. Review them, then save." }
                    @if !dates.is_empty() { (render_date_list(&dates, Some(calendar))) }
                    @for note in calendar.notes.iter().take(MAX_NOTE_COUNT) {
                        p.hint { (render_sentence(note)) }
                    }
                },
                CalendarUpload::Absent => {
                    @if !dates.is_empty() {
                        p { (summary) }
                        (render_date_list(&dates, None))
                        label.inline {
                            input type="checkbox" name="no_dates"
                                checked[fields.has_value("no_dates")];
                            "Remove these dates"
                        }
                    }
                },
            }
        }
    }
}

/// Renders `dates`. If they were parsed from `calendar`, each is followed by its name.
fn render_date_list(dates: &[Date], calendar: Option<&Calendar>) -> Html {
    html! {
        ul.dates.panel tabindex="0" {
            @for (index, date) in dates.iter().enumerate() {
                li {
                    time datetime=(date) { (date.strftime("%a %-d %b %Y")) }
                    " "
                    @if let Some(calendar) = calendar { (calendar.days[index].name) }
                }
            }
        }
    }
}
