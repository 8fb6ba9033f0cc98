//! Recorded operations: steps, sleeps, consumed signals, timeouts, and what a run has sent.
//!
//! A run's journal is a log with one record for each position. An operation is identified by its
//! kind, its name and its occurrence index for that name, so a later attempt finds its result
//! whatever the order of other names.
//!
//! A failure or a timeout is *tentative* until an operation that began after it succeeds, or a child
//! is created. A failed attempt discards the tentative entries, so that they are tried again.

mod commands;
mod index;

pub use commands::{JournalWrite, WriteJournal};
pub(crate) use commands::{
    confirm_entries, delete_journal, discard_tentative_entries, write_entry,
};
pub use index::{Journal, Operation, Recorded, list_page_keys};
