//! The options that resolve ambiguities in a calendar file.

use std::str::FromStr;

use runtree_core::{Code, Problem};
use serde::Deserialize;

use crate::TableOptions;

/// How to read a calendar file. By default each choice is inferred from the file.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CalendarOptions {
    /// The order of day, month and year in dates that are stored as text.
    pub date_order: Option<DateOrder>,
    /// The heading or the letter of the one column to read. Two, separated by a comma, name the
    /// start and end columns of date ranges.
    pub date_column: Option<String>,
    /// How to read the table. `columns` and `all_rows` do not apply.
    pub table: TableOptions,
}

impl CalendarOptions {
    /// Creates the options from a value for each field.
    pub fn new(
        date_order: Option<DateOrder>,
        date_column: Option<String>,
        table: TableOptions,
    ) -> Self {
        Self { date_order, date_column, table }
    }
}

/// The order of the numbers in a date such as 01/02/2027.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum DateOrder {
    /// Day, month, year.
    Dmy,
    /// Month, day, year.
    Mdy,
    /// Year, month, day. It matters only for two-digit years.
    Ymd,
}

impl DateOrder {
    /// Every variant, in declaration order.
    pub(super) const ALL: [Self; 3] = [Self::Dmy, Self::Mdy, Self::Ymd];

    /// Returns the value of the `date_order` option that selects this order.
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Dmy => "dmy",
            Self::Mdy => "mdy",
            Self::Ymd => "ymd",
        }
    }
}

impl FromStr for DateOrder {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let is_match = |order: &Self| order.as_str().eq_ignore_ascii_case(text.trim());
        Self::ALL.into_iter().find(is_match).ok_or_else(|| {
            Code::InvalidSetting
                .with_message(format!("date_order must be dmy, mdy or ymd, got {text:?}"))
        })
    }
}

impl TryFrom<String> for DateOrder {
    type Error = Problem;

    fn try_from(text: String) -> Result<Self, Problem> {
        text.parse()
    }
}
