//! A message from an external service.

use amq_protocol::{
    protocol::BasicProperties,
    types::{AMQPValue, FieldTable, ShortString},
};
use runtree_core::Code;
use tokio::sync::OwnedSemaphorePermit;

use super::{
    IngressQueue,
    properties::{MessageProperties, to_short_string},
};
use crate::{
    Result,
    schema::amqp::{
        IS_SIGNAL_HEADER, ITEM_HEADER, REASON_HEADER, REJECTED_AT_HEADER,
        UNREADABLE_PROPERTIES_HEADER,
    },
};

/// The AMQP `delivery_mode` of a message that survives a broker restart.
pub(crate) const PERSISTENT_DELIVERY_MODE: u8 = 2;
/// The headers that runtree adds to a rejected copy.
const REJECTION_HEADERS: [&str; 4] =
    [REASON_HEADER, REJECTED_AT_HEADER, ITEM_HEADER, IS_SIGNAL_HEADER];

/// A message that an external service published, with its original properties and body.
pub struct InboundMessage {
    pub(crate) delivery_tag: u64,
    pub(crate) routing_key: String,
    /// The queue that delivered the message.
    pub(crate) queue: IngressQueue,
    /// In AMQP's data model, so that a copy preserves headers of every type.
    pub(crate) properties: BasicProperties,
    pub(crate) body: Vec<u8>,
    /// Counts `body` against the connection's buffer limit until the message is dropped.
    pub(crate) buffer_permit: Option<OwnedSemaphorePermit>,
}

impl InboundMessage {
    /// Half of RabbitMQ's maximum frame size, which leaves space for the rejection headers.
    pub(crate) const MAX_PROPERTIES_BYTES: usize = 64 << 10;

    /// Creates a message as if it had been published to `queue`, for an [`Ingress`](super::Ingress)
    /// that does not read AMQP frames. Its delivery tag is 0. Fails if `routing_key`, a property or
    /// a header name is longer than 255 bytes.
    pub fn new(
        queue: IngressQueue,
        routing_key: &str,
        properties: MessageProperties<'_>,
        body: Vec<u8>,
    ) -> Result<Self> {
        Ok(Self {
            delivery_tag: 0,
            routing_key: to_short_string("routing_key", routing_key)?.to_string(),
            queue,
            properties: properties.to_basic_properties()?,
            body,
            buffer_permit: None,
        })
    }

    /// Returns a copy that has `delivery_tag`, for delivering or republishing the message.
    pub fn to_delivery(&self, delivery_tag: u64) -> Self {
        Self {
            delivery_tag,
            routing_key: self.routing_key.clone(),
            queue: self.queue,
            properties: self.properties.clone(),
            body: self.body.clone(),
            buffer_permit: None,
        }
    }

    /// Returns the copy that [`publish_rejected`](super::Ingress::publish_rejected) stores.
    pub fn to_rejected(&self, reason: &str, now_seconds: u64) -> Self {
        Self {
            delivery_tag: 0,
            routing_key: self.routing_key.clone(),
            queue: IngressQueue::Rejected,
            properties: self.build_rejected_properties(reason, now_seconds),
            body: self.body.clone(),
            buffer_permit: None,
        }
    }

    /// Identifies this delivery in an acknowledgement. A consumer's tags are increasing.
    pub fn delivery_tag(&self) -> u64 {
        self.delivery_tag
    }

    pub fn routing_key(&self) -> &str {
        &self.routing_key
    }

    /// Whether the message is an inbox item.
    pub fn is_item(&self) -> bool {
        self.queue == IngressQueue::Inbox
            || (self.get_header(ITEM_HEADER).is_some() && !self.is_signal())
    }

    /// Whether the message is a signal. The header counts only in a rejected copy, so that the
    /// permission to publish to another exchange does not allow signals.
    pub fn is_signal(&self) -> bool {
        match self.queue {
            IngressQueue::Rejected => {
                self.get_header(IS_SIGNAL_HEADER) == Some(&AMQPValue::Boolean(true))
            }
            queue => queue == IngressQueue::Signal,
        }
    }

    pub fn body(&self) -> &[u8] {
        &self.body
    }

    pub fn content_type(&self) -> Option<&str> {
        get_non_empty_text(self.properties.content_type())
    }

    pub fn content_encoding(&self) -> Option<&str> {
        get_non_empty_text(self.properties.content_encoding())
    }

    pub fn message_id(&self) -> Option<&str> {
        get_non_empty_text(self.properties.message_id())
    }

    pub fn reply_to(&self) -> Option<&str> {
        get_non_empty_text(self.properties.reply_to())
    }

    pub fn correlation_id(&self) -> Option<&str> {
        get_non_empty_text(self.properties.correlation_id())
    }

    /// Why the message was rejected, or `None` if it never was.
    pub fn rejection_reason(&self) -> Option<&str> {
        decode_header(REASON_HEADER, self.get_header(REASON_HEADER)?).ok().flatten()
    }

    /// When the message was first rejected, in Unix seconds, or `None` if it never was.
    pub fn rejected_at(&self) -> Option<u64> {
        self.get_header(REJECTED_AT_HEADER)?.as_timestamp()
    }

    /// The name and value of each header that the publisher set. A value is `Ok(None)` if it is
    /// void, and an error if it is not UTF-8 text.
    pub fn headers(&self) -> impl Iterator<Item = (&str, Result<Option<&str>>)> {
        self.properties
            .headers()
            .iter()
            .flat_map(FieldTable::inner)
            .map(|(name, value)| (name.as_str(), value))
            .filter(|(name, _)| !REJECTION_HEADERS.contains(name))
            .map(|(name, value)| (name, decode_header(name, value)))
    }

    fn get_header(&self, name: &str) -> Option<&AMQPValue> {
        self.properties.headers().as_ref()?.inner().get(name)
    }

    /// Returns the properties for a copy in the rejected queue.
    pub(crate) fn build_rejected_properties(
        &self,
        reason: &str,
        now_seconds: u64,
    ) -> BasicProperties {
        let rejected_at = self.rejected_at().unwrap_or(now_seconds);
        let mut headers = self.properties.headers().clone().unwrap_or_default();
        headers.insert(REASON_HEADER.into(), AMQPValue::LongString(reason.into()));
        headers.insert(REJECTED_AT_HEADER.into(), AMQPValue::Timestamp(rejected_at));
        if self.is_signal() || self.get_header(IS_SIGNAL_HEADER).is_some() {
            headers.insert(IS_SIGNAL_HEADER.into(), AMQPValue::Boolean(self.is_signal()));
        }
        if self.queue == IngressQueue::Inbox {
            headers.insert(ITEM_HEADER.into(), AMQPValue::Boolean(true));
        }
        self.copy_properties(headers)
    }

    /// Returns the properties for a copy in the queue that delivered the message.
    pub(crate) fn build_republished_properties(&self) -> BasicProperties {
        let headers = self.properties.headers().clone().unwrap_or_default();
        let properties = self.copy_properties(headers);
        match self.properties.expiration() {
            Some(expiration) => properties.with_expiration(expiration.clone()),
            None => properties,
        }
    }

    /// Omits `expiration`, which would delete a rejected message, and `user_id`, which RabbitMQ
    /// accepts only from that user.
    fn copy_properties(&self, headers: FieldTable) -> BasicProperties {
        let original = &self.properties;
        let mut copy = BasicProperties::default()
            .with_delivery_mode(PERSISTENT_DELIVERY_MODE)
            .with_headers(headers);
        macro_rules! copy_property {
            ($getter:ident, $setter:ident) => {
                if let Some(value) = original.$getter().to_owned() {
                    copy = copy.$setter(value);
                }
            };
        }
        copy_property!(content_type, with_content_type);
        copy_property!(content_encoding, with_content_encoding);
        copy_property!(priority, with_priority);
        copy_property!(correlation_id, with_correlation_id);
        copy_property!(reply_to, with_reply_to);
        copy_property!(message_id, with_message_id);
        copy_property!(timestamp, with_timestamp);
        copy_property!(kind, with_type);
        copy_property!(app_id, with_app_id);
        copy
    }
}

fn get_non_empty_text(property: &Option<ShortString>) -> Option<&str> {
    property.as_ref().map(ShortString::as_str).filter(|text| !text.is_empty())
}

fn decode_header<'a>(name: &str, value: &'a AMQPValue) -> Result<Option<&'a str>> {
    if name == UNREADABLE_PROPERTIES_HEADER {
        return Err(Code::InvalidInput.with_message(format!(
            "a property or a header's name is not UTF-8, or the headers are over {} KiB",
            InboundMessage::MAX_PROPERTIES_BYTES >> 10
        )));
    }
    let bytes = match value {
        AMQPValue::Void => return Ok(None),
        AMQPValue::LongString(text) => text.as_bytes(),
        AMQPValue::ByteArray(bytes) => bytes.as_slice(),
        _ => return Err(Code::InvalidInput.with_message(format!("the header {name} must be text"))),
    };
    match str::from_utf8(bytes) {
        Ok(text) => Ok(Some(text)),
        Err(_) => Err(Code::InvalidInput.with_message(format!("the header {name} is not UTF-8"))),
    }
}
