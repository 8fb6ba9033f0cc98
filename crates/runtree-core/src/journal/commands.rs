//! Writes to a run's journal.

use crate::{
    schema::{JournalEntry, JournalPage, Record, RecordKind, Run},
    transaction::{Command, RUN_OVERHEAD_BYTES, Transaction},
    types::{Code, Id, Problem},
};

/// An entry and its position, as [`Journal::prepare_write`](super::Journal::prepare_write) gives.
#[derive(Clone, Debug)]
pub struct JournalWrite {
    pub position: u32,
    pub entry: JournalEntry,
    /// The end of the journal when the operation began. A success confirms the entries below it.
    pub observed_position: u32,
}

/// Stores entries for the current attempt of a run.
pub struct WriteJournal {
    pub run_id: Id,
    pub attempt: u32,
    pub writes: Vec<JournalWrite>,
}

impl Command for WriteJournal {
    type Output = ();

    fn apply(&self, tx: &mut Transaction) -> Result<(), Problem> {
        let Some(run) = tx.read_run_at_attempt(self.run_id, self.attempt) else {
            return Err(Code::Fenced.with_message("this attempt is over"));
        };
        let mut run = Run::clone(&run);
        for write in &self.writes {
            write_entry(tx, &mut run, write.clone());
        }
        tx.write_run(run);
        Ok(())
    }

    fn estimate_size_bytes(&self) -> usize {
        let entry_sizes = self.writes.iter().map(|write| write.entry.estimate_size_bytes());
        RUN_OVERHEAD_BYTES + entry_sizes.sum::<usize>()
    }
}

/// Stores an entry in the journal of `run`, which the caller must write.
pub(crate) fn write_entry(tx: &mut Transaction, run: &mut Run, write: JournalWrite) {
    let JournalWrite { position, entry, observed_position } = write;
    if entry.kind.is_limited() {
        run.mark_children_followed();
    }
    let state = run.metadata_mut().journal.get_or_insert_default();
    let is_new_page = position >= state.end_position;
    state.end_position = state.end_position.max(position + 1);
    if entry.is_success() {
        state.has_success = true;
        state.confirmed_position = state.confirmed_position.max(observed_position);
    } else {
        state.tentative_position = state.tentative_position.max(position + 1);
    }
    if is_new_page || entry.is_success() {
        run.add_payload_bytes(entry.estimate_size_bytes() as u64);
    }
    write_page(tx, run, position, JournalPage::Entry(entry));
}

fn write_page(tx: &mut Transaction, run: &Run, position: u32, page: JournalPage) {
    let key = RecordKind::Journal.to_page_key(run.id, position);
    tx.write_record(key, Record::Journal(Box::new(page)));
}

/// Makes all entries of `run` final, because it has created a child that may depend on them.
pub(crate) fn confirm_entries(run: &mut Run) {
    if let Some(state) = run.metadata.as_mut().and_then(|metadata| metadata.journal.as_mut()) {
        state.confirmed_position = state.confirmed_position.max(state.end_position);
    }
}

/// Voids the tentative failures and timeouts of `run`, which the caller must write.
pub(crate) fn discard_tentative_entries(tx: &mut Transaction, run: &mut Run) {
    let Some(mut state) = run.metadata().journal else { return };
    if state.tentative_position <= state.confirmed_position {
        return;
    }
    let page = JournalPage::Discard { from_position: state.confirmed_position };
    write_page(tx, run, state.end_position, page);
    state.end_position += 1;
    state.confirmed_position = state.end_position;
    run.metadata_mut().journal = Some(state);
}

/// Deletes the pages that are stored under the id of `run`.
pub(crate) fn delete_journal(tx: &mut Transaction, run: &Run) {
    for position in run.get_own_journal_positions() {
        tx.delete_record(RecordKind::Journal.to_page_key(run.id, position));
    }
}
