//! Signals: named values that are sent to a run, and that its code consumes once each.
//!
//! Unconsumed signals are in a [`Mailbox`](crate::schema::Mailbox), in the run's shard. One commit
//! removes a signal from it and records the value in the run's journal.

mod mailbox;
mod receive;
mod send;

pub(crate) use mailbox::{delete_mailbox, expire_mailbox};
pub use receive::{IfAbsent, TakeSignal, Validator};
pub use send::{SendSignal, SentSignal, derive_signal_topic_id};
