//! The parts of `InboundMessage` on which an in-memory implementation of `Ingress` relies.

use runtree_storage::{InboundMessage, IngressQueue, MessageProperties};

const PROPERTIES: MessageProperties = MessageProperties {
    content_type: Some("application/json"),
    content_encoding: Some("gzip"),
    message_id: Some("order-1"),
    reply_to: Some("replies"),
    correlation_id: Some("request-1"),
    headers: &[("label", "urgent")],
};

fn build_message(queue: IngressQueue) -> InboundMessage {
    InboundMessage::new(queue, "orders", PROPERTIES, b"{}".to_vec()).unwrap()
}

fn assert_original_content(message: &InboundMessage) {
    assert_eq!(message.routing_key(), "orders");
    assert_eq!(message.body(), b"{}");
    assert_eq!(message.content_type(), PROPERTIES.content_type);
    assert_eq!(message.content_encoding(), PROPERTIES.content_encoding);
    assert_eq!(message.message_id(), PROPERTIES.message_id);
    assert_eq!(message.reply_to(), PROPERTIES.reply_to);
    assert_eq!(message.correlation_id(), PROPERTIES.correlation_id);
    assert_eq!(message.headers().collect::<Vec<_>>(), [("label", Ok(Some("urgent")))]);
}

#[test]
fn delivery_has_the_original_content_and_its_own_tag() {
    let delivery = build_message(IngressQueue::Submit).to_delivery(7);
    assert_original_content(&delivery);
    assert_eq!(delivery.delivery_tag(), 7);
    assert!(!delivery.is_item());
    assert_eq!(delivery.rejection_reason(), None);
}

#[test]
fn second_rejection_replaces_the_reason_and_keeps_the_first_time() {
    let rejected = build_message(IngressQueue::Inbox).to_rejected("first", 10);
    let rejected_again = rejected.to_delivery(1).to_rejected("second", 20);
    assert_original_content(&rejected_again);
    assert!(rejected_again.is_item());
    assert_eq!(rejected_again.rejection_reason(), Some("second"));
    assert_eq!(rejected_again.rejected_at(), Some(10));
}

#[test]
fn rejected_copy_is_a_signal_only_if_the_original_was() {
    let headers = &[("runtree-is-signal", "true"), ("runtree-item", "true")];
    for (queue, is_signal) in [(IngressQueue::Signal, true), (IngressQueue::Inbox, false)] {
        let properties = MessageProperties { headers, ..PROPERTIES };
        let original = InboundMessage::new(queue, "orders", properties, Vec::new()).unwrap();
        let rejected_again = original.to_rejected("first", 10).to_rejected("second", 20);
        for message in [original, rejected_again] {
            assert_eq!((message.is_signal(), message.is_item()), (is_signal, !is_signal));
        }
    }
}

#[test]
fn property_over_255_bytes_is_an_error() {
    let message_id = "x".repeat(256);
    let properties = MessageProperties { message_id: Some(&message_id), ..PROPERTIES };
    let result = InboundMessage::new(IngressQueue::Submit, "orders", properties, Vec::new());
    let message = result.err().unwrap().to_string();
    assert!(message.contains("message_id must be at most 255 bytes, got 256"), "{message}");
}
