//! Parses and formats human-readable durations and rates.

use std::{fmt, time::Duration};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{
    limits,
    types::{Code, Problem, Rate},
};

/// 100 leap years, so that adding a duration to a timestamp cannot overflow.
const MAX_DURATION: Duration = Duration::from_hours(100 * 366 * 24);

/// Parses a duration such as `500ms`, `30s`, `1h 30m` or `7d`, of at most 100 years.
pub fn parse_duration(text: &str) -> Result<Duration, Problem> {
    // humantime reads `M` as months, so the typo `5M` for `5m` would otherwise go unnoticed.
    let text = text.trim().to_lowercase();
    let reason = match std::panic::catch_unwind(|| humantime::parse_duration(&text)) {
        Ok(Ok(duration)) if duration <= MAX_DURATION => return Ok(duration),
        // humantime panics if a sum is just above `Duration::MAX`.
        Ok(Ok(_)) | Err(_) => "exceeds the maximum duration of 100 years",
        Ok(Err(_)) => "is not a duration such as 500ms, 30s or 7d",
    };
    Err(Code::InvalidSetting.with_message(format!("{:?} {reason}", limits::truncate_text(text))))
}

/// Parses a rate such as `20/s`, `100/min` or `5/10s`.
pub fn parse_rate(text: &str) -> Result<Rate, Problem> {
    let build_error = || {
        Code::InvalidSetting.with_message(format!("{text:?} is not a rate such as 20/s or 5/10m"))
    };
    let (count_text, period_text) = text.split_once('/').ok_or_else(build_error)?;
    let run_count = count_text.trim().parse().map_err(|_| build_error())?;
    // A unit without a number, as in `20/s`, means one of that unit.
    let period = parse_duration(period_text)
        .or_else(|_| parse_duration(&format!("1{}", period_text.trim())))
        .map_err(|_| build_error())?;
    Ok(Rate::new(run_count, period))
}

/// Formats `rate` as `20/1s`. The catalog hashes this text, so the format must not change.
pub fn format_rate(rate: Rate) -> String {
    format!("{}/{}", rate.runs, HumanDuration(rate.per))
}

/// A duration that is displayed and serialized as text, such as `30s`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema), schema(value_type = String, examples("30s")))]
#[cfg_attr(feature = "openapi", schema(as = Span))]
pub struct HumanDuration(pub Duration);

impl From<Duration> for HumanDuration {
    fn from(duration: Duration) -> Self {
        Self(duration)
    }
}

impl fmt::Display for HumanDuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

/// Formats like [`HumanDuration`], except for whole days: `90days` instead of
/// `2months 29days 2h 52m 48s`.
pub fn format_retention(retention_ms: u64) -> String {
    const DAY_MS: u64 = 24 * 60 * 60 * 1_000;
    match retention_ms / DAY_MS {
        day_count @ 2.. if retention_ms.is_multiple_of(DAY_MS) => format!("{day_count}days"),
        _ => HumanDuration(Duration::from_millis(retention_ms)).to_string(),
    }
}

impl Serialize for HumanDuration {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for HumanDuration {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parse_duration(&String::deserialize(deserializer)?)
            .map(Self)
            .map_err(serde::de::Error::custom)
    }
}
