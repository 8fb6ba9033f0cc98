//! The `[trigger.NAME]` sections.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
};

use runtree::{
    Day, Json, Problem, Trigger,
    calendar::{Calendar, CalendarOptions, DateOrder},
};
use runtree_formats::OptionStyle;
use serde::Deserialize;
use toml::Spanned;

use super::{error::ConfigError, json::convert_dates_to_strings};
use crate::table_args::TableArgs;

pub(super) const TRIGGER_KEYS: &[&str] = &[
    "inbox",
    "cron",
    "input",
    "activity",
    "flow",
    "timezone",
    "weekend",
    "non_working_days",
    "date_order",
    "date_column",
    "sheet",
    "header_row",
    "skip_rows",
    "delimiter",
    "encoding",
    "max_running",
    "missed",
];

/// The keys of a section other than those of [`TableArgs`]. Unknown keys have already been rejected
/// by a check against [`TRIGGER_KEYS`].
#[derive(Deserialize)]
pub(super) struct TriggerSection {
    inbox: Option<String>,
    cron: Option<String>,
    input: Option<toml::Value>,
    activity: Option<String>,
    flow: Option<String>,
    timezone: Option<String>,
    #[serde(default)]
    weekend: Vec<String>,
    non_working_days: Option<toml::Value>,
    date_order: Option<DateOrder>,
    date_column: Option<String>,
    max_running: Option<u32>,
    missed: Option<String>,
}

/// A trigger whose calendar file has not been read, since few subcommands need it.
pub(super) struct ConfiguredTrigger {
    trigger: Trigger,
    calendar_file: Option<CalendarFile>,
}

/// The file that a trigger's `non_working_days` key refers to.
struct CalendarFile {
    path: PathBuf,
    options: CalendarOptions,
}

impl ConfiguredTrigger {
    /// Returns the trigger with the dates of its calendar file. It calls `report_notice` for each
    /// part of that file that it skips.
    pub fn load_trigger(&self, report_notice: impl Fn(&str)) -> Result<Trigger, Problem> {
        let mut trigger = self.trigger.clone();
        if let Some(CalendarFile { path, options }) = &self.calendar_file {
            let calendar = Calendar::open(path, options)
                .map_err(|error| error.with_context(format_args!("trigger `{}`", trigger.name)))?;
            trigger.non_working_days = calendar.list_dates();
            for notice in &calendar.notes {
                report_notice(&format!("{}: {notice}", path.display()));
            }
        }
        Ok(trigger)
    }

    pub fn calendar_path(&self) -> Option<&Path> {
        self.calendar_file.as_ref().map(|file| file.path.as_path())
    }
}

pub(super) fn build_trigger(
    name: &str,
    section: Spanned<TriggerSection>,
    table_args: TableArgs,
    config_directory: &Path,
) -> Result<ConfiguredTrigger, ConfigError> {
    let section_span = section.span();
    let section = section.into_inner();
    let create_error = |message: &dyn Display| {
        ConfigError::new(section_span.clone(), format!("trigger `{name}`: {message}"))
    };

    let Some(activity) = section.activity.xor(section.flow) else {
        return Err(create_error(&"set exactly one of `activity` and `flow`"));
    };
    let mut trigger = Trigger::new(name, activity);
    trigger.inbox = section.inbox;
    trigger.cron = section.cron;
    trigger.max_running = section.max_running;
    if let Some(timezone) = section.timezone {
        trigger.timezone = timezone;
    }
    let input = section.input.map(convert_dates_to_strings);
    trigger.input = Json::encode(&input).map_err(|error| create_error(&error))?;
    if let Some(misfire_policy) = section.missed {
        trigger.missed = misfire_policy
            .parse()
            .map_err(|error: Problem| create_error(&error.with_context("missed")))?;
    }
    let weekend: Result<_, _> = section.weekend.iter().map(|text| Day::parse_name(text)).collect();
    trigger.weekend = weekend.map_err(|error| create_error(&error.with_context("weekend")))?;

    let table_options = table_args.into_options(OptionStyle::Key);
    let mut calendar_file = None;
    match section.non_working_days.map(convert_dates_to_strings) {
        Some(toml::Value::String(path)) => {
            calendar_file = Some(CalendarFile {
                path: config_directory.join(path),
                options: CalendarOptions::new(
                    section.date_order,
                    section.date_column,
                    table_options,
                ),
            });
        }
        Some(dates) => {
            trigger.non_working_days = dates.try_into().map_err(|_| {
                create_error(&"non_working_days must be a file, or a list such as [2027-12-25]")
            })?;
        }
        None => {}
    }
    trigger.validate().map_err(|error| ConfigError::new(section_span, error))?;
    Ok(ConfiguredTrigger { trigger, calendar_file })
}
