//! Assembles messages from AMQP frames, and tolerates properties that cannot be parsed.
//!
//! A delivery is a `basic.deliver` method frame, a content header frame and any number of body
//! frames. The frames of different channels may be interleaved.

use std::collections::HashMap;

use amq_protocol::{
    frame::parsing::parse_content_header,
    protocol::constants::{FRAME_BODY, FRAME_HEADER, FRAME_METHOD},
};
use bytes::Buf;
use lapin::{
    BasicProperties,
    types::{AMQPValue, ChannelId, FieldTable},
};
use runtree_core::limits::MAX_TEXT_BYTES;

use crate::{
    ingress::{InboundMessage, IngressQueue},
    schema::amqp::{REASON_HEADER, UNREADABLE_PROPERTIES_HEADER},
};

/// The class id and the method id of `basic.deliver`.
const BASIC_DELIVER_ID: [u8; 4] = [0, 60, 0, 60];
/// In a content header, the class id and the weight precede the body size.
const BODY_SIZE_OFFSET: usize = 4;
/// How much of unreadable properties is preserved. A rejected copy is then within the size limit.
const MAX_PRESERVED_PROPERTIES_BYTES: usize = InboundMessage::MAX_PROPERTIES_BYTES / 2;
/// Added to the size limit of a rejected message, so that the rejection reason and the broker's own
/// headers cannot make its properties unreadable.
const REJECTION_ALLOWANCE_BYTES: usize = 2 * MAX_TEXT_BYTES;

#[derive(Default)]
pub(super) struct DeliveryDecoder {
    partial_by_channel: HashMap<ChannelId, PartialDelivery>,
}

#[expect(clippy::large_enum_variant, reason = "boxing would add an allocation per message")]
pub(super) enum DecodedFrame {
    /// The frame is not part of a delivery.
    Unrelated,
    /// The frame is part of a delivery that needs more frames.
    Incomplete,
    /// The frame is the last one of a delivery.
    Complete { channel_id: ChannelId, message: InboundMessage },
}

impl DeliveryDecoder {
    /// `frame` must be one whole frame.
    pub fn decode_frame(&mut self, mut frame: &[u8]) -> DecodedFrame {
        let frame_type = frame.get_u8();
        let channel_id = frame.get_u16();
        let payload_length = frame.get_u32() as usize;
        let payload = &frame[..payload_length];

        if frame_type == FRAME_METHOD
            && let Some(arguments) = payload.strip_prefix(&BASIC_DELIVER_ID)
        {
            if let Some(partial) = PartialDelivery::from_deliver_arguments(arguments) {
                self.partial_by_channel.insert(channel_id, partial);
            }
            return DecodedFrame::Incomplete;
        }

        let Some(partial) = self.partial_by_channel.get_mut(&channel_id) else {
            return DecodedFrame::Unrelated;
        };
        match frame_type {
            FRAME_HEADER => partial.apply_content_header(payload),
            FRAME_BODY => partial.message.body.extend_from_slice(payload),
            _ => return DecodedFrame::Unrelated,
        }
        if partial.message.body.len() >= partial.expected_body_bytes
            && let Some(PartialDelivery { message, .. }) =
                self.partial_by_channel.remove(&channel_id)
        {
            return DecodedFrame::Complete { channel_id, message };
        }
        DecodedFrame::Incomplete
    }
}

struct PartialDelivery {
    message: InboundMessage,
    /// The body size in the content header.
    expected_body_bytes: usize,
}

impl PartialDelivery {
    /// Returns `None` if the arguments of `basic.deliver` are truncated.
    fn from_deliver_arguments(mut arguments: &[u8]) -> Option<Self> {
        let _consumer_tag = read_short_string(&mut arguments)?;
        let delivery_tag = arguments.try_get_u64().ok()?;
        let _redelivered = arguments.try_get_u8().ok()?;
        let _exchange = read_short_string(&mut arguments)?;
        let routing_key = read_short_string(&mut arguments)?;
        let message = InboundMessage {
            delivery_tag,
            routing_key: decode_routing_key(routing_key),
            // The consumer that receives the message sets its own queue.
            queue: IngressQueue::Submit,
            properties: BasicProperties::default(),
            body: Vec::new(),
            buffer_permit: None,
        };
        Some(Self { message, expected_body_bytes: 0 })
    }

    fn apply_content_header(&mut self, content_header: &[u8]) {
        let mut remaining = content_header.get(BODY_SIZE_OFFSET..).unwrap_or_default();
        self.expected_body_bytes = remaining.try_get_u64().unwrap_or_default() as usize;
        let encoded_properties = remaining;
        self.message.properties = match parse_properties(content_header) {
            Some(properties) if encoded_properties.len() <= get_size_limit(&properties) => {
                properties
            }
            _ => wrap_unreadable_properties(encoded_properties),
        };
    }
}

/// Consumes a 1-byte length and that many bytes from `input`.
fn read_short_string<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = input.try_get_u8().ok()?;
    input.split_off(..usize::from(length))
}

/// If `bytes` is not UTF-8, each non-ASCII byte becomes `?`. The 3-byte replacement character could
/// make the key exceed AMQP's limit of 255 bytes.
fn decode_routing_key(bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok(routing_key) => routing_key.to_owned(),
        Err(_) => {
            bytes.iter().map(|&byte| if byte.is_ascii() { char::from(byte) } else { '?' }).collect()
        }
    }
}

/// Returns `None` if `content_header` is malformed or has trailing bytes.
fn parse_properties(content_header: &[u8]) -> Option<BasicProperties> {
    let (trailing_bytes, header) = parse_content_header(content_header).ok()?;
    trailing_bytes.is_empty().then_some(header.properties)
}

/// Returns the maximum encoded size of `properties`, in bytes.
fn get_size_limit(properties: &BasicProperties) -> usize {
    match properties.headers() {
        Some(headers) if headers.contains_key(REASON_HEADER) => {
            InboundMessage::MAX_PROPERTIES_BYTES + REJECTION_ALLOWANCE_BYTES
        }
        _ => InboundMessage::MAX_PROPERTIES_BYTES,
    }
}

fn wrap_unreadable_properties(encoded_properties: &[u8]) -> BasicProperties {
    let preserved_length = encoded_properties.len().min(MAX_PRESERVED_PROPERTIES_BYTES);
    let value = AMQPValue::ByteArray(encoded_properties[..preserved_length].into());
    let mut headers = FieldTable::default();
    headers.insert(UNREADABLE_PROPERTIES_HEADER.into(), value);
    BasicProperties::default().with_headers(headers)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Consumer tag `c`, delivery tag 1, exchange `e` and routing key `k`.
    const DELIVER_ARGUMENTS: &[u8] = b"\x01c\0\0\0\0\0\0\0\x01\0\x01e\x01k";
    /// Body size 1, content type `a/b`, the header `k: v` and message id `id`.
    const CONTENT_HEADER: &[u8] =
        b"\0\x3c\0\0\0\0\0\0\0\0\0\x01\xa0\x80\x03a/b\0\0\0\x08\x01kS\0\0\0\x01v\x02id";

    fn decode_message(content_header: &[u8]) -> InboundMessage {
        let mut partial = PartialDelivery::from_deliver_arguments(DELIVER_ARGUMENTS).unwrap();
        partial.apply_content_header(content_header);
        partial.message
    }

    fn build_frame(frame_type: u8, channel_id: ChannelId, payload: &[u8]) -> Vec<u8> {
        let payload_length = (payload.len() as u32).to_be_bytes();
        [&[frame_type], &channel_id.to_be_bytes()[..], &payload_length, payload, &[0xce]].concat()
    }

    #[test]
    fn interleaved_deliveries_are_assembled_per_channel() {
        let mut decoder = DeliveryDecoder::default();
        let deliver_payload = [&BASIC_DELIVER_ID, DELIVER_ARGUMENTS].concat();
        for (frame_type, payload) in
            [(FRAME_METHOD, &deliver_payload[..]), (FRAME_HEADER, CONTENT_HEADER)]
        {
            for channel_id in [1, 2] {
                let decoded = decoder.decode_frame(&build_frame(frame_type, channel_id, payload));
                assert!(matches!(decoded, DecodedFrame::Incomplete));
            }
        }
        let basic_qos_ok = build_frame(FRAME_METHOD, 1, &[0, 60, 0, 11]);
        assert!(matches!(decoder.decode_frame(&basic_qos_ok), DecodedFrame::Unrelated));

        for (expected_channel_id, body) in [(2, b"x"), (1, b"y")] {
            let frame = build_frame(FRAME_BODY, expected_channel_id, body);
            let DecodedFrame::Complete { channel_id, message } = decoder.decode_frame(&frame)
            else {
                panic!("expected a complete delivery on channel {expected_channel_id}");
            };
            assert_eq!(channel_id, expected_channel_id);
            assert_eq!(message.body(), body);
            assert!(matches!(decoder.decode_frame(&frame), DecodedFrame::Unrelated));
        }
    }

    #[test]
    fn corrupted_content_headers_are_parsed_or_marked_unreadable() {
        assert_eq!(decode_message(CONTENT_HEADER).message_id(), Some("id"));
        let mut rng = fastrand::Rng::with_seed(0);
        let mut unreadable_count = 0;
        for _ in 0..50_000 {
            // A quarter of the headers also lose their last byte.
            let length = CONTENT_HEADER.len() - rng.usize(..8) / 6;
            let mut corrupted = CONTENT_HEADER[..length].to_vec();
            for _ in 0..rng.usize(1..4) {
                let index = rng.usize(..corrupted.len());
                corrupted[index] = rng.u8(..);
            }
            // None of these calls may panic.
            PartialDelivery::from_deliver_arguments(&corrupted);
            let message = decode_message(&corrupted);
            message.build_rejected_properties("a reason", 0);
            unreadable_count +=
                message.headers().filter(|(name, _)| *name == UNREADABLE_PROPERTIES_HEADER).count();
        }
        assert!((1_000..49_000).contains(&unreadable_count), "{unreadable_count}");
    }

    #[test]
    fn deeply_nested_headers_are_marked_unreadable() {
        let mut field_table = vec![0; 4];
        for _ in 0..9_000 {
            let outer_length = (field_table.len() as u32 + 3).to_be_bytes();
            field_table = [&outer_length[..], b"\x01kF", &field_table].concat();
        }
        let message = decode_message(&[&CONTENT_HEADER[..12], b"\x20\0", &field_table].concat());
        let (header_name, _) = message.headers().next().unwrap();
        assert_eq!(header_name, UNREADABLE_PROPERTIES_HEADER);
    }
}
