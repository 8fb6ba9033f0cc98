//! The invariants of signals: each is stored once, leaves its mailbox only for a journal, is
//! consumed in order, and wakes the run that waits for it.

use std::collections::{BTreeMap, BTreeSet};

use runtree::Json;
use runtree_core::{
    Id, Payload,
    schema::{
        Commit, JournalPage, Mailbox, OperationKind, OperationResult, RecordKey, RecordKind, Signal,
    },
};

use super::{Oracle, decode_inline, decode_puts, describe_run};
use crate::{coverage::Event, workload::SignalValue};

/// A signal's name and value.
type NamedValue = (String, SignalValue);

#[derive(Default)]
pub struct Signals {
    /// The unconsumed signals that have the right type, by mailbox id and sequence number.
    mailboxes: BTreeMap<Id, BTreeMap<u32, NamedValue>>,
    /// Each signal that was ever stored, with the id of its mailbox.
    stored: BTreeSet<(NamedValue, Id)>,
    /// The number of consumed signals, by lineage id, name and sender.
    consumed_counts: BTreeMap<(Id, String, String), u32>,
}

impl Oracle {
    pub(super) fn check_mailboxes(&mut self, commit: &Commit, pages: &[(RecordKey, JournalPage)]) {
        let mut consumed = Vec::new();
        let mut timeouts = Vec::new();
        for (key, page) in pages {
            let JournalPage::Entry(entry) = page else { continue };
            let (mailbox_id, name) = (self.runs[&key.id].get_mailbox_id(), entry.name.to_string());
            match (entry.kind, &entry.result) {
                (OperationKind::Signal, Some(OperationResult::Value(value))) => {
                    consumed.push(((name, value.decode().unwrap()), mailbox_id));
                }
                (OperationKind::Signal, None) => timeouts.push((mailbox_id, name)),
                _ => {}
            }
        }
        for (mailbox_id, name) in timeouts {
            check_invariant!(
                self,
                !self.has_unconsumed_signal(mailbox_id, &name),
                "a wait timed out although the mailbox {mailbox_id} has a signal `{name}`"
            );
        }
        let large_values = BTreeMap::from_iter(decode_puts(commit, RecordKind::SignalValue));
        for (key, mailbox) in decode_puts(commit, RecordKind::Mailbox) {
            self.check_mailbox(key.id, &mailbox, &large_values, &consumed);
        }
        // A signal that one commit both stores and consumes is in no mailbox record.
        self.signals.stored.extend(consumed);
        self.check_signal_wake_ups();
    }

    fn check_mailbox(
        &mut self,
        mailbox_id: Id,
        mailbox: &Mailbox,
        large_values: &BTreeMap<RecordKey, Json>,
        consumed: &[(NamedValue, Id)],
    ) {
        let mut removed = self.signals.mailboxes.remove(&mailbox_id).unwrap_or_default();
        let mut unconsumed = BTreeMap::new();
        for Signal { name, sequence_number, value, .. } in &mailbox.signals {
            if let Some(signal) = removed.remove(sequence_number) {
                unconsumed.insert(*sequence_number, signal);
                continue;
            }
            let value_key = RecordKind::SignalValue.to_page_key(mailbox_id, *sequence_number);
            let value =
                large_values.get(&value_key).cloned().map_or(value.clone(), Payload::Inline);
            let Some(value) = decode_inline::<SignalValue>(&value) else { continue };
            let signal = (name.to_string(), value);
            check_invariant!(
                self,
                self.signals.stored.insert((signal.clone(), mailbox_id)),
                "the signal {signal:?} was stored twice"
            );
            unconsumed.insert(*sequence_number, signal);
            let is_early = !self.runs.contains_key(&mailbox.owner_id);
            self.coverage.count_event_if(is_early, Event::SignalArrivedBeforeRun);
        }
        for signal in removed.into_values() {
            check_invariant!(
                self,
                consumed.contains(&(signal.clone(), mailbox_id)),
                "the signal {signal:?} was lost"
            );
        }
        self.signals.mailboxes.insert(mailbox_id, unconsumed);
    }

    fn has_unconsumed_signal(&self, mailbox_id: Id, name: &str) -> bool {
        let mailbox = self.signals.mailboxes.get(&mailbox_id);
        mailbox.is_some_and(|signals| signals.values().any(|(other, _)| other == name))
    }

    fn check_signal_wake_ups(&mut self) {
        for run in self.runs.values().filter(|run| run.is_suspended()) {
            for name in &run.get_suspension().unwrap().conditions.signal_names {
                check_invariant!(
                    self,
                    !self.has_unconsumed_signal(run.get_mailbox_id(), name),
                    "{} stays suspended although its signal `{name}` has arrived",
                    describe_run(run)
                );
            }
        }
    }

    /// Checks a signal whose sender has received an acknowledgement.
    pub fn check_signal_stored(&mut self, name: &str, value: &SignalValue) {
        let signal = (name.to_owned(), value.clone());
        check_invariant!(
            self,
            self.signals.stored.iter().any(|(stored, _)| *stored == signal),
            "the signal {signal:?} was accepted, but is not in the state store"
        );
    }

    /// Checks a signal that a wait of `run_id` has returned, other than in a replay.
    pub(super) fn check_signal_order(&mut self, run_id: Id, name: String, value: SignalValue) {
        let key = (self.get_lineage_id(run_id), name, value.sender.clone());
        let consumed_count = self.signals.consumed_counts.entry(key).or_default();
        let expected_index = std::mem::replace(consumed_count, *consumed_count + 1);
        check_invariant!(
            self,
            value.index == expected_index,
            "run {run_id} consumed the signal {value:?}, expected the index {expected_index}"
        );
    }
}
