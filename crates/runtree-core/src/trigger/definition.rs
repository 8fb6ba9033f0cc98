//! The definition of a trigger, as the catalog stores it. Fields are stored by position: add new
//! ones last.

use jiff::civil::Date;
use serde::{Deserialize, Serialize};

use super::{Schedule, cron::check_cron_intent};
use crate::types::{Code, Json, Problem, limits, string_enum};

string_enum! {
    /// A day of the week.
    Day {
        /// Monday.
        Mon = "mon",
        /// Tuesday.
        Tue = "tue",
        /// Wednesday.
        Wed = "wed",
        /// Thursday.
        Thu = "thu",
        /// Friday.
        Fri = "fri",
        /// Saturday.
        Sat = "sat",
        /// Sunday.
        Sun = "sun",
    }
}

impl Day {
    /// Parses a full name such as `Saturday`, or an abbreviation such as `sat`.
    pub fn parse_name(text: &str) -> Result<Self, Problem> {
        const FULL_NAMES: [&str; 7] =
            ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];
        let abbreviation = match FULL_NAMES.iter().find(|name| name.eq_ignore_ascii_case(text)) {
            Some(full_name) => &full_name[..3],
            None => text,
        };
        abbreviation.parse()
    }
}

string_enum! {
    /// Which of a schedule's missed occurrences are run once it can fire again.
    #[derive(Default)]
    #[non_exhaustive]
    #[cfg_attr(feature = "openapi", schema(as = Missed))]
    MisfirePolicy {
        /// Only the latest occurrence.
        #[default]
        Latest = "latest",
        /// Every occurrence, oldest first.
        All = "all",
    }
}

/// Starts a run for each item of an inbox, or at each occurrence of a cron expression.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Trigger {
    /// At most 128 bytes.
    pub name: String,
    /// The name or UUID of the `external` activity or flow that the trigger starts.
    pub activity: String,
    /// The inbox whose items the trigger consumes.
    pub inbox: Option<String>,
    /// A cron expression, as an alternative to `inbox`: five fields, or six with the seconds first.
    pub cron: Option<String>,
    /// The input of a schedule's runs. Default: `null`.
    pub input: Json,
    /// An IANA name, such as `Asia/Kolkata`. Default: `UTC`.
    pub timezone: String,
    /// The days of the week on which the trigger starts no run. Default: none.
    pub weekend: Vec<Day>,
    /// Up to 10,000 dates on which the trigger starts no run. Default: none.
    pub non_working_days: Vec<Date>,
    /// The maximum number of its unfinished runs, up to 1,000. Default: no limit.
    pub max_running: Option<u32>,
    /// What a schedule does about missed occurrences.
    pub missed: MisfirePolicy,
}

impl Trigger {
    /// The limit on the length of [`Trigger::non_working_days`].
    pub const MAX_NON_WORKING_DAYS: usize = 10_000;
    /// Bounds the trigger's state, which lists its unfinished runs.
    const MAX_RUNNING_LIMIT: u32 = 1_000;

    /// Creates a trigger of `activity`. It is not valid until its `inbox` or its `cron` is set.
    pub fn new(name: impl Into<String>, activity: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            activity: activity.into(),
            inbox: None,
            cron: None,
            input: Json::null(),
            timezone: "UTC".into(),
            weekend: Vec::new(),
            non_working_days: Vec::new(),
            max_running: None,
            missed: MisfirePolicy::default(),
        }
    }

    /// Starts a run for each item of `inbox`.
    pub fn inbox(self, inbox: impl Into<String>) -> Self {
        Self { inbox: Some(inbox.into()), ..self }
    }

    /// Starts a run with `input` at each occurrence of `expression`.
    pub fn cron(self, expression: impl Into<String>, input: Json) -> Self {
        Self { cron: Some(expression.into()), input, ..self }
    }

    /// Starts no run on `weekend` days or `non_working_days`, which are dates in `timezone`.
    pub fn calendar(self, timezone: &str, weekend: &[Day], non_working_days: &[Date]) -> Self {
        Self {
            timezone: timezone.into(),
            weekend: weekend.into(),
            non_working_days: non_working_days.into(),
            ..self
        }
    }

    /// Fails if the name, the time zone or the cron expression is invalid, or a setting is out of
    /// range or conflicts with another.
    pub fn validate(&self) -> Result<(), Problem> {
        self.validate_settings().map_err(|message| {
            Code::InvalidSetting.with_message(format!("trigger `{}`: {message}", self.name))
        })
    }

    fn validate_settings(&self) -> Result<(), String> {
        limits::validate_name(&self.name).map_err(|error| error.to_string())?;
        match (&self.inbox, &self.cron) {
            (None, None) => return Err("it needs an `inbox` or a `cron`".into()),
            (Some(_), Some(_)) => return Err("set `inbox` or `cron`, not both".into()),
            _ => {}
        }
        let has_schedule_settings =
            self.input != Json::null() || self.missed != MisfirePolicy::default();
        if self.inbox.is_some() && has_schedule_settings {
            return Err(
                "`input` and `missed` require `cron`; with `inbox`, the items are the inputs"
                    .into(),
            );
        }
        if let Some(max_running) = self.max_running
            && !(1..=Self::MAX_RUNNING_LIMIT).contains(&max_running)
        {
            return Err(format!(
                "max_running must be from 1 to {}, got {max_running}",
                Self::MAX_RUNNING_LIMIT
            ));
        }
        if self.non_working_days.len() > Self::MAX_NON_WORKING_DAYS {
            return Err(format!(
                "it has {} dates, which is more than the limit of {} non-working days",
                self.non_working_days.len(),
                Self::MAX_NON_WORKING_DAYS
            ));
        }
        Schedule::new(self).map_err(|error| error.to_string())?;
        self.cron.as_deref().map_or(Ok(()), check_cron_intent)
    }
}
