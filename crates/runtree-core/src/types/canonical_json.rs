//! The canonical text of a JSON value, from which digests and ids are derived.

use std::{borrow::Cow, collections::BTreeMap};

use serde_json::{Value, value::RawValue};

use super::Json;

/// A number with at most this many characters has at most 15 significant digits, so no two such
/// numbers share an `f64`.
const MAX_EXACT_NUMBER_LENGTH: usize = 15;

impl Json {
    fn is_canonical(&self) -> bool {
        !self.as_str().contains(['{', '\\'])
    }

    /// The text with sorted object keys and normalized escapes. Different values have different
    /// texts, whatever the precision of their numbers.
    pub(crate) fn to_canonical_text(&self) -> Cow<'_, str> {
        if self.is_canonical() {
            return Cow::Borrowed(self.as_str());
        }
        let mut text = String::with_capacity(self.as_str().len());
        match write_canonical(self.as_str(), &mut text) {
            Ok(()) => Cow::Owned(text),
            Err(_) => Cow::Borrowed(self.as_str()),
        }
    }

    /// The text behind the digests that format 1 stored, in which long numbers are rounded.
    pub(crate) fn to_format_1_text(&self) -> Cow<'_, str> {
        match serde_json::from_str::<Value>(self.as_str()) {
            Ok(mut value) if !self.is_canonical() => {
                value.sort_all_objects();
                Cow::Owned(value.to_string())
            }
            _ => Cow::Borrowed(self.as_str()),
        }
    }
}

fn write_canonical(json: &str, output: &mut String) -> serde_json::Result<()> {
    match json.as_bytes().first() {
        Some(b'{') => {
            let fields: BTreeMap<String, &RawValue> = serde_json::from_str(json)?;
            output.push('{');
            for (index, (name, value)) in fields.iter().enumerate() {
                if index > 0 {
                    output.push(',');
                }
                output.push_str(&serde_json::to_string(name)?);
                output.push(':');
                write_canonical(value.get(), output)?;
            }
            output.push('}');
        }
        Some(b'[') => {
            let items: Vec<&RawValue> = serde_json::from_str(json)?;
            output.push('[');
            for (index, item) in items.iter().enumerate() {
                if index > 0 {
                    output.push(',');
                }
                write_canonical(item.get(), output)?;
            }
            output.push(']');
        }
        Some(b'"') if json.contains('\\') => {
            output.push_str(&serde_json::from_str::<Value>(json)?.to_string());
        }
        Some(b'-' | b'0'..=b'9') => output.push_str(&normalize_number(json)),
        _ => output.push_str(json),
    }
    Ok(())
}

/// Gives `1.50` and `15e-1` one representation. A number that `f64` could round is unchanged.
fn normalize_number(number: &str) -> Cow<'_, str> {
    if number.bytes().all(|byte| byte.is_ascii_digit()) {
        return Cow::Borrowed(number);
    }
    let mantissa = number.split(['e', 'E']).next().unwrap_or(number);
    let is_zero = !mantissa.contains(|digit| matches!(digit, '1'..='9'));
    let is_exact = number.len() <= MAX_EXACT_NUMBER_LENGTH
        && (is_zero || number.parse().is_ok_and(f64::is_normal));
    match serde_json::from_str::<Value>(number) {
        Ok(value) if is_exact => Cow::Owned(value.to_string()),
        _ => Cow::Borrowed(number),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_json(text: &str) -> Json {
        text.parse().unwrap()
    }

    #[test]
    fn ordinary_values_keep_their_format_1_text() {
        for text in [
            r#"{"b":[1,1.50,-0,15e-1,0.0,true,null,{}],"a":{"z":"\u00e9\n","\u0041":"é"}}"#,
            r#"{"id":18446744073709551615,"x":0.30000000000000004,"a":1,"a":2}"#,
            r#""\/""#,
            "[1.50]",
        ] {
            assert_eq!(parse_json(text).to_canonical_text(), parse_json(text).to_format_1_text());
        }
    }
}
