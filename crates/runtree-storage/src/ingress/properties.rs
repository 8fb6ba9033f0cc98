//! The properties of an external message, as plain text.

use amq_protocol::{
    protocol::BasicProperties,
    types::{AMQPValue, FieldTable, ShortString},
};
use runtree_core::Code;

use crate::Result;

/// The properties that runtree reads from an external message.
#[derive(Clone, Copy, Debug, Default)]
pub struct MessageProperties<'a> {
    pub content_type: Option<&'a str>,
    pub content_encoding: Option<&'a str>,
    pub message_id: Option<&'a str>,
    pub reply_to: Option<&'a str>,
    pub correlation_id: Option<&'a str>,
    /// The name and the text value of each header.
    pub headers: &'a [(&'a str, &'a str)],
}

impl MessageProperties<'_> {
    pub(super) fn to_basic_properties(self) -> Result<BasicProperties> {
        let mut headers = FieldTable::default();
        for &(name, value) in self.headers {
            let name = to_short_string("a header name", name)?;
            headers.insert(name, AMQPValue::LongString(value.into()));
        }
        let mut properties = BasicProperties::default().with_headers(headers);
        if let Some(value) = self.content_type {
            properties = properties.with_content_type(to_short_string("content_type", value)?);
        }
        if let Some(value) = self.content_encoding {
            properties =
                properties.with_content_encoding(to_short_string("content_encoding", value)?);
        }
        if let Some(value) = self.message_id {
            properties = properties.with_message_id(to_short_string("message_id", value)?);
        }
        if let Some(value) = self.reply_to {
            properties = properties.with_reply_to(to_short_string("reply_to", value)?);
        }
        if let Some(value) = self.correlation_id {
            properties = properties.with_correlation_id(to_short_string("correlation_id", value)?);
        }
        Ok(properties)
    }
}

/// Fails if `value` exceeds the length of an AMQP short string.
pub(super) fn to_short_string(field_name: &str, value: &str) -> Result<ShortString> {
    ShortString::try_new(value).map_err(|_| {
        let length = value.len();
        Code::InvalidInput
            .with_message(format!("{field_name} must be at most 255 bytes, got {length}"))
    })
}
