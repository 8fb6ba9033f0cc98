//! The storage layer of runtree: Redis with RabbitMQ, or one SQLite file.
//!
//! | Trait | Purpose | Implementations |
//! | --- | --- | --- |
//! | [`StateStore`] | Records, indexes and counters | [`Redis`], [`Sqlite`] |
//! | [`Broker`] | Work queues and deferred exchanges | [`Amqp`], [`Sqlite`] |
//! | [`Ingress`] | Messages from external services, and rejected messages | [`Amqp`] |
//! | [`ReplySender`] | Replies to external services | [`Amqp`] |
//!
//! This crate has no business rules. Every call has a timeout and reconnects if necessary; retries
//! are left to the caller. Applications depend on the `runtree` crate, not on this one.

mod address;
mod amqp;
mod broker;
mod error;
mod ingress;
mod reconnecting;
mod redis;
mod reply;
mod schema;
mod server;
mod sqlite;
mod state_store;

pub use crate::{
    amqp::Amqp,
    broker::{Broker, Delivery, QueueDepth},
    error::Result,
    ingress::{
        InboundConsumer, InboundMessage, Ingress, IngressQueue, MessageProperties,
        RejectedQueueLock,
    },
    redis::{Acknowledgement, DurabilityError, DurabilityOptions, DurabilityStatus, Redis},
    reply::ReplySender,
    sqlite::Sqlite,
    state_store::{StateStore, StoreStatus},
};
