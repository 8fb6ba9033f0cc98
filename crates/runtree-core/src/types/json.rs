//! Inputs and outputs. They are stored as JSON text, so that numbers never lose precision.

use std::{fmt, str::FromStr, sync::Arc};

use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{self, DeserializeOwned},
    ser,
};
use serde_json::value::RawValue;

use super::{
    Code, Problem,
    limits::{MAX_ENVELOPE_NESTING_DEPTH, MAX_NESTING_DEPTH, build_nesting_error},
};

/// Any JSON value, as compact text. It is the input and output of an activity that is addressed
/// by name. Create one with [`Json::encode`] or [`str::parse`].
#[derive(Clone, PartialEq, Eq)]
pub struct Json(Arc<str>);

impl Json {
    /// `null`.
    pub fn null() -> Self {
        Self("null".into())
    }

    /// `{}`.
    pub fn empty() -> Self {
        Self("{}".into())
    }

    /// Appends the field `name` to `object`, which must be a compact, non-empty JSON object.
    pub(crate) fn append_field(object: &str, name: &str, value: &Self) -> Self {
        Self(format!("{},\"{name}\":{value}}}", &object[..object.len() - 1]).into())
    }

    /// Serializes `value`. Fails if JSON cannot represent it, as with NaN, or if it is nested
    /// deeper than 100 levels.
    pub fn encode<T: Serialize + ?Sized>(value: &T) -> Result<Self, Problem> {
        let text = serde_json::to_string(value).map_err(build_encoding_error)?;
        let json = Self::minify(&text, MAX_NESTING_DEPTH)?;
        // serde_json writes NaN and the infinities as null, which would silently change the value.
        // MessagePack preserves them.
        if text.contains("null") {
            let msgpack = rmp_serde::to_vec(value).map_err(build_encoding_error)?;
            rmp_serde::from_slice::<FiniteValue>(&msgpack).map_err(build_encoding_error)?;
        }
        Ok(json)
    }

    /// Serializes an envelope: a wrapper, such as a flow's batch, around values that were already
    /// validated. Unlike [`Json::encode`], it allows four more levels of nesting for the wrapper,
    /// and does not check for NaN.
    pub fn encode_envelope<T: Serialize + ?Sized>(envelope: &T) -> Result<Self, Problem> {
        let text = serde_json::to_string(envelope).map_err(build_encoding_error)?;
        Self::minify(&text, MAX_ENVELOPE_NESTING_DEPTH)
    }

    /// Deserializes with the nesting limit of [`Json::encode_envelope`], for use in
    /// `#[serde(deserialize_with)]`.
    pub fn deserialize_envelope<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Self, D::Error> {
        Self::deserialize_with_depth(deserializer, MAX_ENVELOPE_NESTING_DEPTH)
    }

    fn deserialize_with_depth<'de, D: Deserializer<'de>>(
        deserializer: D,
        max_depth: usize,
    ) -> Result<Self, D::Error> {
        if !deserializer.is_human_readable() {
            return Arc::deserialize(deserializer).map(Self);
        }
        let raw = Box::<RawValue>::deserialize(deserializer)?;
        Self::minify(raw.get(), max_depth).map_err(de::Error::custom)
    }

    /// Deserializes the value as a `T`. The error names the path of the invalid field.
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T, Problem> {
        serde_json::from_str(&self.0).or_else(|_| {
            // Tracking the path is slower, so only a failure pays for it.
            serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(&self.0))
                .map_err(|error| Code::InvalidInput.with_message(error.to_string()))
        })
    }

    /// Returns the JSON text, which is on one line.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Removes the whitespace between the tokens of `text`, which must be valid JSON. Fails if it
    /// is nested deeper than `max_depth`.
    fn minify(text: &str, max_depth: usize) -> Result<Self, Problem> {
        let mut depth = 0;
        // `output` has the text before `copied_until`. It is allocated only if there is whitespace.
        let mut output = String::new();
        let mut copied_until = 0;
        let mut bytes = text.bytes().enumerate();
        while let Some((offset, byte)) = bytes.next() {
            match byte {
                b'"' => {
                    // Skip to the closing quote, stepping over each escaped character.
                    while let Some((_, b'\\')) =
                        bytes.find(|(_, byte)| matches!(byte, b'"' | b'\\'))
                    {
                        bytes.next();
                    }
                }
                b'[' | b'{' if depth == max_depth => return Err(build_nesting_error()),
                b'[' | b'{' => depth += 1,
                b']' | b'}' => depth = depth.saturating_sub(1),
                b' ' | b'\t' | b'\r' | b'\n' => {
                    output.push_str(&text[copied_until..offset]);
                    copied_until = offset + 1;
                }
                _ => {}
            }
        }
        if copied_until == 0 {
            return Ok(Self(text.into()));
        }
        output.push_str(&text[copied_until..]);
        Ok(Self(output.into()))
    }
}

fn build_encoding_error(error: impl fmt::Display) -> Problem {
    Code::InvalidInput.with_message(format!("the value cannot be written as JSON: {error}"))
}

impl FromStr for Json {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let json = Self::minify(text, MAX_NESTING_DEPTH)?;
        serde_json::from_str::<FiniteValue>(text)
            .map_err(|error| Code::InvalidInput.with_message(format!("malformed JSON: {error}")))?;
        Ok(json)
    }
}

impl fmt::Display for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Debug for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Serialize for Json {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if !serializer.is_human_readable() {
            return serializer.serialize_str(&self.0);
        }
        let raw: &RawValue = serde_json::from_str(&self.0).map_err(ser::Error::custom)?;
        raw.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::deserialize_with_depth(deserializer, MAX_NESTING_DEPTH)
    }
}

#[cfg(feature = "openapi")]
impl utoipa::ToSchema for Json {}

#[cfg(feature = "openapi")]
impl utoipa::PartialSchema for Json {
    fn schema() -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
        let schema = utoipa::openapi::ObjectBuilder::new()
            .schema_type(utoipa::openapi::schema::SchemaType::AnyValue);
        schema.description(Some("Any JSON value.")).into()
    }
}

/// Deserializes from any value whose numbers are all finite, and discards it.
struct FiniteValue;

impl<'de> Deserialize<'de> for FiniteValue {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self)
    }
}

macro_rules! ignore_values {
    ($($visit:ident($($kind:ty)?)),*) => {
        $(fn $visit<E: de::Error>(self $(, _: $kind)?) -> Result<Self, E> { Ok(self) })*
    };
}

impl<'de> de::Visitor<'de> for FiniteValue {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    ignore_values!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64));
    ignore_values!(visit_str(&str), visit_bytes(&[u8]));

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Self, E> {
        if number.is_finite() {
            Ok(self)
        } else {
            Err(E::custom(format!("{number} is not a finite number")))
        }
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        while items.next_element::<Self>()?.is_some() {}
        Ok(self)
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut entries: A) -> Result<Self, A::Error> {
        while entries.next_entry::<Self, Self>()?.is_some() {}
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parsing_removes_only_whitespace_between_tokens() {
        let text = "{ \"b\" : [ 18446744073709551615, 0.10, {} ],\r\n \"a \\\" [\": \"é \\\\\" }";
        let json: Json = text.parse().unwrap();
        assert_eq!(json.as_str(), r#"{"b":[18446744073709551615,0.10,{}],"a \" [":"é \\"}"#);
        assert_eq!(Json::encode(&json).unwrap(), json);
    }

    #[test]
    fn non_finite_numbers_are_rejected() {
        let error = Json::encode(&[Some(1.0), None, Some(f64::NAN)]).unwrap_err();
        assert!(error.to_string().contains("NaN"), "{error}");
        assert!(Json::encode(&f32::INFINITY).is_err());
        assert!("1e999".parse::<Json>().is_err());
        assert_eq!(Json::encode(&[Some(1.5), None]).unwrap().as_str(), "[1.5,null]");
    }

    #[test]
    fn nesting_beyond_the_limit_is_rejected() {
        let parse_nested = |depth| ("[".repeat(depth) + &"]".repeat(depth)).parse::<Json>();
        assert!(parse_nested(MAX_NESTING_DEPTH).is_ok());
        assert_eq!(parse_nested(MAX_NESTING_DEPTH + 1).unwrap_err().code(), Code::OverLimit);
        assert_eq!(parse_nested(1_000_000).unwrap_err().code(), Code::OverLimit);
    }

    #[test]
    fn type_error_names_the_field_path() {
        let json: Json = r#"{"sizes":[1,"two"]}"#.parse().unwrap();
        let error = json.decode::<std::collections::HashMap<String, Vec<u8>>>().unwrap_err();
        assert!(error.to_string().starts_with("sizes[1]: invalid type"), "{error}");
    }
}
