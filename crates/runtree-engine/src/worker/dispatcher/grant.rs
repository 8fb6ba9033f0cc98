//! Grants free slots to buffered runs, in the order that the scheduler selects.

use tokio::sync::OwnedSemaphorePermit;

use super::Dispatcher;

impl Dispatcher {
    /// Whether the dispatcher could use a free slot.
    pub(super) fn has_work(&self) -> bool {
        self.find_consumer_to_resubscribe().is_some() || self.select_consumer().is_some()
    }

    /// Claims the next runs with `slots` and with all other free slots.
    pub(super) fn grant_slots(&mut self, mut slots: OwnedSemaphorePermit) {
        while let Some(index) = self.find_consumer_to_resubscribe() {
            self.subscribe(index);
        }
        let semaphore = &self.session.worker.slots;
        let free_count = semaphore.available_permits() as u32;
        if let Ok(free_slots) = semaphore.clone().try_acquire_many_owned(free_count) {
            slots.merge(free_slots);
        }
        while slots.num_permits() > 0
            && let Some(index) = self.select_consumer()
        {
            let is_contended = self.list_active_consumers().nth(1).is_some();
            let max_count = if is_contended {
                self.scheduler.limit_grant(index, slots.num_permits())
            } else {
                slots.num_permits()
            };
            let messages = &mut self.consumers[index].messages;
            let Some(message) = messages.front_mut() else { break };
            // A claim is one commit, so its runs must be in one shard.
            let shard = message.runs[0].1.id.shard();
            let runs_in_shard = message.runs.iter().take_while(|(_, run)| run.id.shard() == shard);
            let run_count = runs_in_shard.take(max_count).count();
            self.scheduler.record_grant(index, run_count, is_contended);
            let Some(granted_slots) = slots.split(run_count) else { break };
            let runs = message.runs.drain(..run_count).collect();
            let claim = self.session.claim_runs(runs, granted_slots, None);
            let session = self.session.clone();
            let ack_tracker = message.ack_tracker.clone();
            self.session.tasks.spawn(async move {
                if claim.await.is_ok() {
                    ack_tracker.mark_processed(session.engine(), run_count).await;
                }
            });
            if message.runs.is_empty() {
                messages.pop_front();
            }
            if messages.is_empty() {
                self.buffered.remove(&index);
            }
        }
    }

    fn find_consumer_to_resubscribe(&self) -> Option<usize> {
        self.unsubscribed.iter().copied().find(|index| self.is_eligible(*index))
    }

    /// Returns the eligible consumers that have buffered runs or await a delivery.
    fn list_active_consumers(&self) -> impl Iterator<Item = usize> {
        self.buffered
            .iter()
            .chain(&self.awaiting_delivery)
            .copied()
            .filter(|index| self.is_eligible(*index))
    }

    /// Returns `None` if no consumer has runs, or if the next in the schedule awaits a delivery.
    fn select_consumer(&self) -> Option<usize> {
        let index = self.scheduler.select_queue(self.list_active_consumers())?;
        self.buffered.contains(&index).then_some(index)
    }
}
