//! The encoding of records and messages: a format version byte, then MessagePack. A record also
//! begins with its [`Version`].

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

use super::{Version, get_record_version};
use crate::types::{Code, Problem};

/// The format that this release writes, and the newest one that it reads.
pub const FORMAT_VERSION: u8 = 2;
/// Enough for a typical run record, so that encoding one allocates once.
const INITIAL_RECORD_CAPACITY_BYTES: usize = 384;

pub fn encode_record<T: Serialize + ?Sized>(version: Version, value: &T) -> Bytes {
    let mut buffer = Vec::with_capacity(INITIAL_RECORD_CAPACITY_BYTES);
    buffer.extend(version.to_be_bytes());
    encode_value(buffer, value)
}

pub fn decode_record<T: DeserializeOwned>(record: &[u8]) -> Result<T, Problem> {
    decode_value(record.get(size_of::<Version>()..).unwrap_or_default())
}

pub fn decode_versioned_record<T: DeserializeOwned>(
    record: &[u8],
) -> Result<(Version, T), Problem> {
    Ok((get_record_version(Some(record)), decode_record(record)?))
}

/// Returns the format version in which `record` was written.
pub fn get_record_format(record: &[u8]) -> Option<u8> {
    record.get(size_of::<Version>()).copied()
}

/// Fails if `record` was written in a format newer than [`FORMAT_VERSION`].
pub fn check_record_format(record: &[u8]) -> Result<(), Problem> {
    get_record_format(record).map_or(Ok(()), |format| check_format_version(format.into()))
}

/// Fails if `format` is newer than [`FORMAT_VERSION`].
pub fn check_format_version(format: u32) -> Result<(), Problem> {
    if format > FORMAT_VERSION.into() {
        return Err(Code::Unreadable.with_message(format!(
            "the stored data has format {format}, and this runtree reads up to format \
             {FORMAT_VERSION}; upgrade runtree"
        )));
    }
    Ok(())
}

/// Appends the format version and `value` to `buffer`.
pub(super) fn encode_value<T: Serialize + ?Sized>(mut buffer: Vec<u8>, value: &T) -> Bytes {
    buffer.push(FORMAT_VERSION);
    rmp_serde::encode::write(&mut buffer, value).expect("writing plain data to a Vec cannot fail");
    buffer.into()
}

pub(super) fn decode_value<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Problem> {
    let (format, body) = bytes.split_first().unwrap_or((&FORMAT_VERSION, &[]));
    check_format_version((*format).into())?;
    rmp_serde::from_slice(body)
        .map_err(|error| Code::Unreadable.with_message(format!("stored data is damaged: {error}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn newer_or_truncated_record_is_rejected() {
        let mut record = encode_record(7, "text").to_vec();
        assert_eq!(decode_record::<String>(&record).unwrap(), "text");
        assert!(decode_record::<String>(&record[..11]).is_err());
        assert!(decode_record::<String>(&[]).is_err());
        record[8] = FORMAT_VERSION + 1;
        let error = decode_record::<String>(&record).unwrap_err();
        assert!(error.to_string().contains("upgrade runtree"), "{error}");
    }
}
