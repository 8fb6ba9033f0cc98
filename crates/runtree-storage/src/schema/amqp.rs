//! The names of queues, exchanges, headers and connections in RabbitMQ.
//!
//! Queue and exchange names are relative to the namespace: see [`qualify_name`].

use std::fmt::Display;

use super::DEFERRED_QUEUE_PREFIX;

/// The queue and exchange for run submissions.
pub const SUBMIT_QUEUE: &str = "submit";
/// The queue and exchange for inbox items.
pub const INBOX_QUEUE: &str = "inbox";
/// The queue and exchange for signals.
pub const SIGNAL_QUEUE: &str = "signal";
/// The queue and exchange for rejected messages.
pub const REJECTED_QUEUE: &str = "rejected";
/// Holds one summary per rejected message.
pub const REJECTED_INDEX_QUEUE: &str = "rejected.index";
/// An exclusive queue, which RabbitMQ deletes when the connection that declared it closes.
pub const REJECTED_LOCK_QUEUE: &str = "rejected.lock";
/// The routing key of the message that tests publishing. No queue has this name, so the broker
/// confirms the message and drops it.
pub const CHECK_ROUTING_KEY: &str = "check";

const RESERVED_NAMES: [&str; 7] = [
    SUBMIT_QUEUE,
    INBOX_QUEUE,
    SIGNAL_QUEUE,
    REJECTED_QUEUE,
    REJECTED_INDEX_QUEUE,
    REJECTED_LOCK_QUEUE,
    CHECK_ROUTING_KEY,
];
/// The prefixes of the work queues and of the deferred queues.
const RESERVED_PREFIXES: [&str; 4] = ["roots.", "children.", "suspects.", DEFERRED_QUEUE_PREFIX];

/// Why a message was rejected.
pub const REASON_HEADER: &str = "runtree-reason";
/// When a message was first rejected.
pub const REJECTED_AT_HEADER: &str = "runtree-rejected-at";
/// Marks a rejected message that was published as an inbox item.
pub const ITEM_HEADER: &str = "runtree-item";
/// Is true in a rejected message that was published as a signal.
pub const IS_SIGNAL_HEADER: &str = "runtree-is-signal";
/// Replaces properties that cannot be parsed or are too large, and holds their first bytes.
pub const UNREADABLE_PROPERTIES_HEADER: &str = "runtree-unreadable-properties";

// The roles in the connection names that RabbitMQ's management tools show.
pub const PUBLISHER_CONNECTION_ROLE: &str = "publisher";
pub const CONSUMER_CONNECTION_ROLE: &str = "consumer";
pub const INGRESS_CONNECTION_ROLE: &str = "intake";

/// Returns the full name of a queue or exchange, `NAMESPACE.NAME`.
pub fn qualify_name(namespace: &str, relative_name: impl Display) -> String {
    format!("{namespace}.{relative_name}")
}

/// Whether runtree uses `full_name` for one of the queues of `namespace`.
pub fn is_reserved_name(namespace: &str, full_name: &str) -> bool {
    let relative_name = full_name.strip_prefix(namespace).and_then(|rest| rest.strip_prefix('.'));
    relative_name.is_some_and(|name| {
        RESERVED_NAMES.contains(&name)
            || RESERVED_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
    })
}
