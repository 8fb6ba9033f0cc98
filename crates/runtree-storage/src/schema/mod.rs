//! The names that this crate stores in Redis, RabbitMQ and SQLite.
//!
//! Existing data, running processes of other releases and external publishers depend on every
//! string here, so changing one requires a migration. The names of record kinds, indexes and work
//! queues are defined in `runtree-core`.

pub mod amqp;
pub mod redis;
pub mod sqlite;

use std::fmt::{self, Display};

use runtree_core::Id;

const DEFERRED_QUEUE_PREFIX: &str = "deferred.";

/// The name of the queue that holds the deferred messages of the run `parent_id`. In RabbitMQ it
/// follows the namespace, and is also the name of the deferred exchange.
pub fn format_deferred_queue_name(parent_id: Id) -> impl Display {
    fmt::from_fn(move |formatter| write!(formatter, "{DEFERRED_QUEUE_PREFIX}{parent_id}"))
}
