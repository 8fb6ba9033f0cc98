//! Prepares TOML values for conversion to JSON.

use toml::Value;

/// Replaces every date and time in `value` with its text, since JSON has no such type.
pub(super) fn convert_dates_to_strings(value: Value) -> Value {
    match value {
        Value::Datetime(datetime) => Value::String(datetime.to_string()),
        Value::Array(elements) => {
            Value::Array(elements.into_iter().map(convert_dates_to_strings).collect())
        }
        Value::Table(table) => Value::Table(
            table.into_iter().map(|(key, value)| (key, convert_dates_to_strings(value))).collect(),
        ),
        scalar => scalar,
    }
}
