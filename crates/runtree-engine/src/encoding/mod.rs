//! The encodings of external messages: JSON, and the subset of MessagePack that JSON can represent.

mod content_type;

use jiff::Timestamp;
use rmpv::{ValueRef, decode::read_value_ref_with_max_depth};
use runtree_core::{Code, Json, Problem, limits, limits::MAX_NESTING_DEPTH};
use serde::{Serialize, de::IgnoredAny};
use serde_json::{Map, Number, Value};

pub use self::content_type::ContentType;

type Result<T> = std::result::Result<T, Problem>;

/// The extension type that the MessagePack specification assigns to timestamps.
const TIMESTAMP_EXTENSION_TYPE: i8 = -1;
/// The one marker byte that is invalid in MessagePack.
const RESERVED_MARKER: u8 = 0xc1;
/// `rmpv` counts two for each nesting level. The exact limit is applied later, to the JSON.
const MAX_READER_DEPTH: usize = 2 * MAX_NESTING_DEPTH + 8;

fn build_input_error(message: impl Into<String>) -> Problem {
    Code::InvalidInput.with_message(message)
}

pub fn decode_body(body: &[u8], content_type: &ContentType) -> Result<Json> {
    content_type.check_supported()?;
    if body.is_empty() {
        return Err(build_input_error("the body is empty; for no input send null"));
    }
    if !content_type.is_msgpack() {
        let text = content_type.decode_text(body).map_err(|error| {
            build_input_error(format!(
                "{error}; for MessagePack set the content type application/msgpack"
            ))
        })?;
        return text.parse();
    }
    let build_malformed_error = |message: &dyn std::fmt::Display| {
        build_input_error(format!("malformed MessagePack: {message}"))
    };
    let mut remaining_bytes = body;
    let value =
        read_value_ref_with_max_depth(&mut remaining_bytes, MAX_READER_DEPTH).map_err(|error| {
            match error {
                rmpv::decode::Error::DepthLimitExceeded => limits::build_nesting_error(),
                error => build_malformed_error(&error),
            }
        })?;
    if !remaining_bytes.is_empty() {
        return Err(build_malformed_error(&"there is more after the first value"));
    }
    // `rmpv` reads the reserved marker as nil, whereas `rmp_serde` rejects it.
    if body.contains(&RESERVED_MARKER) {
        rmp_serde::from_slice::<IgnoredAny>(body).map_err(|error| build_malformed_error(&error))?;
    }
    Json::encode(&convert_to_json(value)?)
}

fn convert_to_json(value: ValueRef) -> Result<Value> {
    let convert_float = |number: f64| {
        Number::from_f64(number).ok_or_else(|| {
            build_input_error(format!("the body contains {number}, which JSON cannot represent"))
        })
    };
    Ok(match value {
        ValueRef::Nil => Value::Null,
        ValueRef::Boolean(boolean) => boolean.into(),
        ValueRef::Integer(number) => {
            number.as_i64().map_or_else(|| number.as_u64().into(), Value::from)
        }
        ValueRef::F32(number) => convert_float(number.into())?.into(),
        ValueRef::F64(number) => convert_float(number)?.into(),
        ValueRef::String(text) => text
            .into_str()
            .ok_or_else(|| build_input_error("the body contains a string that is not UTF-8"))?
            .into(),
        ValueRef::Binary(_) => {
            return Err(build_input_error(
                "the body contains binary data, which JSON cannot represent; send text, such as base64",
            ));
        }
        ValueRef::Ext(TIMESTAMP_EXTENSION_TYPE, bytes) => {
            let instant = decode_timestamp(bytes).ok_or_else(|| {
                build_input_error("the body contains a timestamp that is malformed or out of range")
            })?;
            instant.to_string().into()
        }
        ValueRef::Ext(extension_type, _) => {
            return Err(build_input_error(format!(
                "the body contains the extension type {extension_type}, which JSON cannot represent"
            )));
        }
        ValueRef::Array(items) => items.into_iter().map(convert_to_json).collect::<Result<_>>()?,
        ValueRef::Map(entries) => {
            let mut object = Map::new();
            for (key, value) in entries {
                let key = match convert_to_json(key)? {
                    Value::String(text) => text,
                    Value::Number(number) if !number.is_f64() => number.to_string(),
                    _ => {
                        return Err(build_input_error(
                            "the body contains a key that is neither a string nor an integer",
                        ));
                    }
                };
                if object.insert(key, convert_to_json(value)?).is_some() {
                    return Err(build_input_error(
                        "the body contains a map in which a key occurs twice",
                    ));
                }
            }
            object.into()
        }
    })
}

/// Decodes the 32-, 64- and 96-bit forms of MessagePack's timestamp extension.
fn decode_timestamp(bytes: &[u8]) -> Option<Timestamp> {
    let bits = bytes.iter().take(12).fold(0, |bits, byte| bits << 8 | u128::from(*byte));
    let (nanos, seconds) = match bytes.len() {
        4 => (0, bits as i64),
        8 => (bits >> 34, (bits % (1 << 34)) as i64),
        12 => (bits >> 64, bits as i64),
        _ => return None,
    };
    Timestamp::new(seconds, (nanos < 1_000_000_000).then_some(nanos as i32)?).ok()
}

/// Encodes `document` as MessagePack or JSON, and returns the content type and the bytes.
pub fn encode_document(
    document: &impl Serialize,
    is_msgpack: bool,
) -> Result<(&'static str, Vec<u8>)> {
    let build_encoding_error = |error: &dyn std::fmt::Display| {
        build_input_error(format!("cannot encode a reply: {error}"))
    };
    let json = serde_json::to_vec(document).map_err(|error| build_encoding_error(&error))?;
    if !is_msgpack {
        return Ok(("application/json", json));
    }
    // Converted through JSON, since runtree's types serialize to MessagePack in their stored forms.
    let value: Value =
        serde_json::from_slice(&json).map_err(|error| build_encoding_error(&error))?;
    Ok((
        "application/msgpack",
        rmp_serde::to_vec(&value).map_err(|error| build_encoding_error(&error))?,
    ))
}
