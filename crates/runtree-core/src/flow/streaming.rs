//! The batches of a streaming flow, which consumes an inbox.
//!
//! The batches are roots and not children of the flow's run, so that its record stays small. Its
//! call tree is still not complete until they have ended.

use crate::{
    inbox::{VersionedItem, try_remove_item},
    lifecycle::NewRun,
    schema::{ParentRef, RecordKind, Run},
    transaction::{Command, Transaction},
    types::{ChildKind, Code, Id, Problem},
};

/// A rough size of the writes that remove one item from its inbox.
const ITEM_REMOVAL_BYTES: usize = 64;

/// Removes items from an inbox and creates the batches that process them.
///
/// The output is the flow's in-flight batches. It is `None`, and nothing is written, if another
/// command has removed or changed one of the items.
pub struct DispatchBatches {
    pub flow_id: Id,
    pub attempt: u32,
    /// The flow's batches that are known to have ended.
    pub ended_run_ids: Vec<Id>,
    /// Each batch's run and its items.
    pub batches: Vec<(NewRun, Vec<VersionedItem>)>,
}

impl DispatchBatches {
    fn items(&self) -> impl Iterator<Item = &VersionedItem> {
        self.batches.iter().flat_map(|(_, items)| items)
    }
}

impl Command for DispatchBatches {
    type Output = Option<Vec<Id>>;

    fn apply(&self, tx: &mut Transaction) -> Result<Self::Output, Problem> {
        let mut run = match tx.read_run_at_attempt(self.flow_id, self.attempt) {
            Some(run) if !run.is_cancel_requested => Run::clone(&run),
            _ => return Err(Code::Fenced.with_message("this attempt is over")),
        };
        // Every item is checked, so that the commit verifies all of their versions.
        let mut are_all_current = true;
        for VersionedItem { item, version } in self.items() {
            are_all_current &= tx.has_version(RecordKind::InboxItem.to_key(item.id), *version);
        }
        if !are_all_current {
            return Ok(None);
        }
        let progress = run.progress.get_or_insert_default();
        for item in self.items() {
            if try_remove_item(tx, item) {
                progress.total += 1;
            }
        }

        let parent = ParentRef {
            id: run.id,
            child_kind: ChildKind::Start,
            when: None,
            attempt: Some(self.attempt),
        };
        let Some(flow) = run.as_flow_mut() else { return Ok(None) };
        flow.in_flight_run_ids.retain(|run_id| !self.ended_run_ids.contains(run_id));
        for (new_run, _) in &self.batches {
            let mut batch = Run::clone(&new_run.create_root(tx));
            batch.parent = Some(parent);
            flow.in_flight_run_ids.push(batch.id);
            tx.write_run(batch);
        }
        let in_flight_run_ids = flow.in_flight_run_ids.clone();
        tx.write_run(run);
        Ok(Some(in_flight_run_ids))
    }

    fn estimate_size_bytes(&self) -> usize {
        self.batches
            .iter()
            .map(|(new_run, items)| {
                new_run.estimate_size_bytes() + ITEM_REMOVAL_BYTES * items.len()
            })
            .sum()
    }
}
