//! An attempt's in-memory index of its run's journal.

use std::{collections::BTreeMap, sync::Arc};

use super::JournalWrite;
use crate::{
    schema::{
        JournalEntry, JournalPage, OperationKind, OperationResult, RecordKey, RecordKind, Run,
    },
    types::{
        Code, HashMap, Problem,
        limits::{MAX_RECORDED_BYTES, MAX_RECORDED_OPERATIONS},
    },
};

type OperationName = (OperationKind, Arc<str>);

/// One occurrence of an operation in the current attempt.
#[derive(Clone, Debug)]
pub struct Operation {
    pub kind: OperationKind,
    pub name: Arc<str>,
    pub occurrence: u32,
    /// An earlier operation of this attempt had this occurrence, and was abandoned.
    pub follows_abandoned: bool,
    observed_position: u32,
}

impl Operation {
    fn to_name(&self) -> OperationName {
        (self.kind, self.name.clone())
    }
}

/// What the journal has for an [`Operation`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Recorded {
    Nothing,
    TimedOut,
    Result(OperationResult),
}

#[derive(Default)]
struct Occurrences {
    next_occurrence: u32,
    is_next_abandoned: bool,
    /// Each entry with its position, by first occurrence.
    entries: BTreeMap<u32, (u32, JournalEntry)>,
}

impl Occurrences {
    fn find_entry(&self, occurrence: u32) -> Option<&(u32, JournalEntry)> {
        self.entries.range(..=occurrence).next_back().map(|(_, entry)| entry)
    }
}

#[derive(Default)]
pub struct Journal {
    operations: HashMap<OperationName, Occurrences>,
    end_position: u32,
    confirmed_position: u32,
    /// The number and the size of the results that count against the limits.
    limited_count: usize,
    limited_bytes: usize,
}

/// Returns the key of each journal page of `run`, in order.
pub fn list_page_keys(run: &Run) -> Vec<RecordKey> {
    let earlier_runs = run.get_earlier_runs().iter();
    let segments = earlier_runs.map(|earlier| (earlier.id, earlier.journal_end_position));
    let mut keys = Vec::new();
    for (run_id, end_position) in segments.chain([(run.id, run.get_own_journal_positions().end)]) {
        let positions = keys.len() as u32..end_position;
        keys.extend(positions.map(|position| RecordKind::Journal.to_page_key(run_id, position)));
    }
    keys
}

/// Returns the number and the size of the limited results in `entry`.
fn measure_entry(entry: &JournalEntry) -> (usize, usize) {
    let has_result = !matches!(entry.result, None | Some(OperationResult::Waiting { .. }));
    if entry.kind.is_limited() && has_result { (1, entry.estimate_size_bytes()) } else { (0, 0) }
}

impl Journal {
    /// Indexes the journal of `run`. `pages` has the record of each of [`list_page_keys`].
    pub fn load(run: &Run, pages: Vec<Option<JournalPage>>) -> Self {
        let state = run.metadata().journal.unwrap_or_default();
        let mut journal = Self {
            end_position: state.end_position,
            confirmed_position: state.confirmed_position,
            ..Self::default()
        };
        let mut tentative_entries = Vec::new();
        for (position, page) in (0..).zip(pages) {
            match page {
                Some(JournalPage::Entry(entry)) => {
                    if !entry.is_success() {
                        let name = (entry.kind, entry.name.clone());
                        tentative_entries.push((position, name, entry.first_occurrence));
                    }
                    journal.insert_entry(position, entry);
                }
                Some(JournalPage::Discard { from_position }) => {
                    for (position, name, occurrence) in tentative_entries.drain(..) {
                        if position >= from_position {
                            journal.remove_entry(position, &name, occurrence);
                        }
                    }
                }
                None => {}
            }
        }
        journal
    }

    /// Adds an entry that is stored, or is being stored, at `position`.
    pub fn insert_entry(&mut self, position: u32, entry: JournalEntry) {
        let (count, byte_count) = measure_entry(&entry);
        self.limited_count += count;
        self.limited_bytes += byte_count;
        let entries =
            &mut self.operations.entry((entry.kind, entry.name.clone())).or_default().entries;
        // The new entry supersedes the deadline of its first occurrence, even if it is discarded.
        if let Some((_, (_, previous))) = entries.range_mut(..entry.first_occurrence).next_back()
            && previous.get_last_occurrence() == entry.first_occurrence
        {
            previous.result = None;
        }
        entries.insert(entry.first_occurrence, (position, entry));
    }

    /// Removes the entry at `position`, unless a later one has replaced it.
    fn remove_entry(&mut self, position: u32, name: &OperationName, first_occurrence: u32) {
        let Some(Occurrences { entries, .. }) = self.operations.get_mut(name) else { return };
        if let Some((entry_position, entry)) = entries.get(&first_occurrence)
            && *entry_position == position
        {
            let (count, byte_count) = measure_entry(entry);
            self.limited_count -= count;
            self.limited_bytes -= byte_count;
            entries.remove(&first_occurrence);
        }
    }

    /// Begins the next occurrence of the operation `name`.
    pub fn begin_operation(&mut self, kind: OperationKind, name: Arc<str>) -> Operation {
        let occurrences = self.operations.entry((kind, name.clone())).or_default();
        let occurrence = occurrences.next_occurrence;
        occurrences.next_occurrence += 1;
        let follows_abandoned = std::mem::take(&mut occurrences.is_next_abandoned);
        Operation {
            kind,
            name,
            occurrence,
            follows_abandoned,
            observed_position: self.end_position,
        }
    }

    /// Returns the operation of a `kind` that has one result for each name, however often it is
    /// requested. Its success confirms no entry.
    pub fn get_unique_operation(kind: OperationKind, name: Arc<str>) -> Operation {
        Operation { kind, name, occurrence: 0, follows_abandoned: false, observed_position: 0 }
    }

    /// Gives the occurrence of an `operation` whose result was not delivered to the next operation
    /// of that name.
    pub fn abandon_operation(&mut self, operation: &Operation) {
        if let Some(occurrences) = self.operations.get_mut(&operation.to_name())
            && occurrences.next_occurrence == operation.occurrence + 1
        {
            occurrences.next_occurrence -= 1;
            occurrences.is_next_abandoned = true;
        }
    }

    fn find_entry(&self, operation: &Operation) -> Option<&(u32, JournalEntry)> {
        self.operations.get(&operation.to_name())?.find_entry(operation.occurrence)
    }

    pub fn get_recorded(&self, operation: &Operation) -> Recorded {
        let Some((_, entry)) = self.find_entry(operation) else { return Recorded::Nothing };
        let last_occurrence = entry.get_last_occurrence();
        match &entry.result {
            _ if operation.occurrence < last_occurrence => Recorded::TimedOut,
            Some(result) if operation.occurrence == last_occurrence => {
                Recorded::Result(result.clone())
            }
            _ => Recorded::Nothing,
        }
    }

    /// Iterates over the results of all operations of `kind`, with their names.
    pub fn list_results(
        &self,
        kind: OperationKind,
    ) -> impl Iterator<Item = (&str, &OperationResult)> {
        let operations = self.operations.iter().filter(move |((other, _), _)| *other == kind);
        let entries = operations.flat_map(|(_, occurrences)| occurrences.entries.values());
        entries.filter_map(|(_, entry)| Some((&*entry.name, entry.result.as_ref()?)))
    }

    /// Fails if the run may record no more steps, sleeps or signals.
    pub fn check_limits(&self) -> Result<(), Problem> {
        let excess = if self.limited_count >= MAX_RECORDED_OPERATIONS {
            format!("{MAX_RECORDED_OPERATIONS} steps, sleeps and consumed signals")
        } else if self.limited_bytes >= MAX_RECORDED_BYTES {
            format!("{} MiB of step results and consumed signals", MAX_RECORDED_BYTES >> 20)
        } else {
            return Ok(());
        };
        Err(Code::OverLimit.with_message(format!(
            "the run has reached its limit of {excess}; continue the work in a child run"
        )))
    }

    /// Prevents later results from being merged into the existing entries.
    pub fn confirm_entries(&mut self) {
        self.confirmed_position = self.end_position;
    }

    /// Assigns a position to the `result` of `operation`, where `None` is a timeout. If the last
    /// entry has only its deadline or the preceding timeouts, that entry is replaced.
    pub fn prepare_write(
        &mut self,
        operation: &Operation,
        result: Option<OperationResult>,
    ) -> JournalWrite {
        let is_replaceable = |(position, entry): &&(u32, JournalEntry)| {
            position + 1 == self.end_position
                && *position >= self.confirmed_position
                && entry.get_last_occurrence() == operation.occurrence
                && matches!(entry.result, None | Some(OperationResult::Waiting { .. }))
        };
        let (position, first_occurrence) = match self.find_entry(operation).filter(is_replaceable) {
            Some((position, entry)) => (*position, entry.first_occurrence),
            None => (self.end_position, operation.occurrence),
        };
        self.end_position = position + 1;
        let entry = JournalEntry {
            kind: operation.kind,
            name: operation.name.clone(),
            first_occurrence,
            timeout_count: operation.occurrence - first_occurrence + u32::from(result.is_none()),
            result,
        };
        JournalWrite { position, entry, observed_position: operation.observed_position }
    }

    /// Frees the position of a prepared `write` that was not stored, if it is the last.
    pub fn cancel_write(&mut self, write: &JournalWrite) {
        let occurrences = self.operations.get(&(write.entry.kind, write.entry.name.clone()));
        let stored_entry = occurrences
            .and_then(|occurrences| occurrences.entries.get(&write.entry.first_occurrence));
        let is_in_use = stored_entry.is_some_and(|(position, _)| *position == write.position);
        if write.position + 1 == self.end_position && !is_in_use {
            self.end_position -= 1;
            self.confirmed_position = self.confirmed_position.min(self.end_position);
        }
    }
}
