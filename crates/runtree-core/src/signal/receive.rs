//! Consumes a signal.

use std::sync::Arc;

use super::mailbox::{read_mailbox, write_mailbox};
use crate::{
    journal::{JournalWrite, write_entry},
    schema::{JournalEntry, OperationResult, Payload, Record, RecordKind, Run, Signal},
    transaction::{Command, Transaction},
    types::{Code, Failure, FailureKind, Id, Json, Millis, Problem},
};

/// Fails if a value does not have the type that its receiver expects.
pub type Validator = fn(&Json) -> Result<(), Problem>;

/// Moves the oldest signal with the name of `write` from the mailbox to the journal.
///
/// A value that `validate` rejects stays in the mailbox, for corrected code. The first wait that
/// finds it records a failure, and later ones skip it.
///
/// The output is the entry that was recorded, if any.
pub struct TakeSignal {
    pub run_id: Id,
    pub attempt: u32,
    /// Its entry's result is replaced.
    pub write: JournalWrite,
    pub validate: Validator,
    pub if_absent: IfAbsent,
}

/// What [`TakeSignal`] records if there is no signal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IfAbsent {
    Nothing,
    /// The deadline of a wait that begins.
    Deadline(Millis),
    Timeout,
}

fn read_value(tx: &mut Transaction, mailbox_id: Id, signal: &Signal) -> Option<Json> {
    if let Payload::Inline(value) = &signal.value {
        return Some(value.clone());
    }
    match tx.read_record(RecordKind::SignalValue.to_page_key(mailbox_id, signal.sequence_number))? {
        Record::Payload(value) => Some(value.clone()),
        _ => None,
    }
}

impl TakeSignal {
    fn take_signal(&self, tx: &mut Transaction, mailbox_id: Id) -> Option<OperationResult> {
        let name = &self.write.entry.name;
        let mailbox = read_mailbox(tx, mailbox_id)?;
        let signals = mailbox.signals.iter().enumerate();
        let (index, result) =
            signals.filter(|(_, signal)| signal.name == *name).find_map(|(index, signal)| {
                // If the value is not loaded yet, the command is applied again.
                let value = read_value(tx, mailbox_id, signal).unwrap_or_else(Json::null);
                let result = (self.validate)(&value).map(|()| value);
                (result.is_ok() || !signal.is_rejected).then_some((index, result))
            })?;
        let mut mailbox = Arc::unwrap_or_clone(mailbox);
        let result = match result {
            Ok(value) => {
                let signal = mailbox.signals.remove(index);
                if signal.value == Payload::External {
                    let page = signal.sequence_number;
                    tx.delete_record(RecordKind::SignalValue.to_page_key(mailbox_id, page));
                }
                OperationResult::Value(value)
            }
            Err(error) => {
                mailbox.signals[index].is_rejected = true;
                let message = format!("the signal `{name}` has the wrong type: {error}");
                let failure = Failure::new(FailureKind::Error, message);
                OperationResult::Failure { failure, is_permanent: true }
            }
        };
        write_mailbox(tx, mailbox_id, mailbox);
        Some(result)
    }
}

impl Command for TakeSignal {
    type Output = Option<JournalEntry>;

    fn apply(&self, tx: &mut Transaction) -> Result<Option<JournalEntry>, Problem> {
        let Some(run) = tx.read_run_at_attempt(self.run_id, self.attempt) else {
            return Err(Code::Fenced.with_message("this attempt is over"));
        };
        // Only this command writes the page, so after a lost response its version shows that the
        // commit was applied. Otherwise a second signal would replace the first.
        tx.read_record(RecordKind::Journal.to_page_key(run.id, self.write.position));
        let mut write = self.write.clone();
        write.entry.result = match (self.take_signal(tx, run.get_mailbox_id()), self.if_absent) {
            (Some(result), _) => Some(result),
            (None, IfAbsent::Nothing) => return Ok(None),
            (None, IfAbsent::Deadline(deadline)) => Some(OperationResult::Waiting { deadline }),
            (None, IfAbsent::Timeout) => {
                write.entry.timeout_count += 1;
                None
            }
        };
        let entry = write.entry.clone();
        let mut run = Run::clone(&run);
        write_entry(tx, &mut run, write);
        tx.write_run(run);
        Ok(Some(entry))
    }
}
