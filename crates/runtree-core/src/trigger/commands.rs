//! Fires, pauses and resumes triggers.

use std::sync::Arc;

use crate::{
    inbox::{VersionedItem, estimate_item_bytes, insert_item, try_remove_item},
    lifecycle::NewRun,
    schema::{Item, Record, RecordKind, TriggerState, Version, get_routing_version_key},
    transaction::{Command, Transaction},
    types::{HashSet, Id, Millis, Problem},
};

/// Applies `update` to the state of a trigger, and writes the state if that changed it.
fn update_trigger_state<T>(
    tx: &mut Transaction,
    trigger_id: Id,
    update: impl FnOnce(&mut Transaction, &mut TriggerState) -> T,
) -> T {
    let key = RecordKind::TriggerState.to_key(trigger_id);
    let previous_state = match tx.read_expecting_absent(key) {
        Some(Record::TriggerState(state)) => state.clone(),
        _ => Arc::default(),
    };
    let mut state = TriggerState::clone(&previous_state);
    let result = update(tx, &mut state);
    if state != *previous_state {
        tx.write_record(key, Record::TriggerState(Arc::new(state)));
    }
    result
}

/// An event for which a trigger creates a run.
pub enum TriggerEvent {
    /// An inbox item, with its run or the error for which it is dead-lettered.
    Item(VersionedItem, Result<NewRun, Problem>),
    /// An occurrence of the schedule, with its run.
    Occurrence(Millis, NewRun),
}

/// Processes a trigger's `events` in order, until it has `max_running` runs in flight.
///
/// The output is the number of events that were processed. It is `None`, and nothing is written, if
/// `routing_version` is stale or `valid_until` has passed.
pub struct FireTrigger {
    pub routing_version: Version,
    pub trigger_id: Id,
    /// The end of the working day on which the command was prepared.
    pub valid_until: Millis,
    pub max_running: Option<u32>,
    /// The trigger's runs that are known to have ended.
    pub ended_run_ids: HashSet<Id>,
    pub events: Vec<TriggerEvent>,
}

impl FireTrigger {
    /// Returns false if another command has already processed `event`.
    fn try_process_event(
        &self,
        tx: &mut Transaction,
        state: &mut TriggerState,
        event: &TriggerEvent,
    ) -> bool {
        let new_run = match event {
            TriggerEvent::Occurrence(scheduled_at, new_run) => {
                if *scheduled_at <= state.processed_until {
                    return false;
                }
                state.processed_until = *scheduled_at;
                new_run
            }
            TriggerEvent::Item(versioned_item, new_run) => {
                if !try_remove_item(tx, versioned_item) {
                    return false;
                }
                match new_run {
                    Ok(new_run) => new_run,
                    Err(error) => {
                        let mut item = Item::clone(&versioned_item.item);
                        item.dead_letter_reason = Some(error.to_string());
                        insert_item(tx, Arc::new(item));
                        return true;
                    }
                }
            }
        };
        if self.max_running.is_some() {
            state.in_flight_run_ids.push(new_run.id);
        }
        new_run.create_root(tx);
        true
    }

    fn process_events(&self, tx: &mut Transaction, state: &mut TriggerState) -> usize {
        if self.max_running.is_some() {
            state.in_flight_run_ids.retain(|run_id| !self.ended_run_ids.contains(run_id));
        } else {
            state.in_flight_run_ids.clear();
        }
        let max_in_flight = self.max_running.map_or(usize::MAX, |count| count as usize);
        let mut processed_count = 0;
        for event in &self.events {
            if state.is_paused || state.in_flight_run_ids.len() >= max_in_flight {
                break;
            }
            if self.try_process_event(tx, state, event) {
                processed_count += 1;
            }
        }
        processed_count
    }
}

impl Command for FireTrigger {
    type Output = Option<usize>;

    fn apply(&self, tx: &mut Transaction) -> Result<Self::Output, Problem> {
        if !tx.has_version(get_routing_version_key(), self.routing_version)
            || tx.now() >= self.valid_until
        {
            return Ok(None);
        }
        let processed_count =
            update_trigger_state(tx, self.trigger_id, |tx, state| self.process_events(tx, state));
        Ok(Some(processed_count))
    }

    fn estimate_size_bytes(&self) -> usize {
        let estimate_event_bytes = |event: &TriggerEvent| match event {
            TriggerEvent::Item(versioned_item, _) => estimate_item_bytes(&versioned_item.item),
            TriggerEvent::Occurrence(_, new_run) => new_run.estimate_size_bytes(),
        };
        self.events.iter().map(estimate_event_bytes).sum()
    }
}

/// Pauses or resumes a trigger. The occurrences of a schedule during the pause are skipped.
pub struct SetTriggerPaused {
    pub trigger_id: Id,
    pub is_paused: bool,
}

impl Command for SetTriggerPaused {
    type Output = ();

    fn apply(&self, tx: &mut Transaction) -> Result<(), Problem> {
        update_trigger_state(tx, self.trigger_id, |tx, state| {
            if state.is_paused && !self.is_paused {
                state.processed_until = state.processed_until.max(tx.now());
                tx.notify_topic(self.trigger_id);
            }
            state.is_paused = self.is_paused;
        });
        Ok(())
    }
}
