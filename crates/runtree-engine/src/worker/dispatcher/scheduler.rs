//! Shares a worker's slots among its queues, by weighted fair queuing on virtual time.

use runtree_core::schema::QueueClass;

/// A queue of child or high-priority runs starts this many runs for each run of a root queue.
const PRIORITY_WEIGHT: u64 = 4;

pub(super) struct Scheduler {
    queues: Vec<QueueShare>,
    /// A queue that was idle resumes from this time, so that it accumulates no credit while idle.
    virtual_time: u64,
}

struct QueueShare {
    cost_per_run: u64,
    /// The virtual time up to which the queue has been served.
    served_until: u64,
}

impl Scheduler {
    pub fn new(classes: impl Iterator<Item = QueueClass>) -> Self {
        let build_share = |class| QueueShare {
            cost_per_run: if class == QueueClass::Roots { PRIORITY_WEIGHT } else { 1 },
            served_until: 0,
        };
        Self { queues: classes.map(build_share).collect(), virtual_time: 0 }
    }

    /// Must be called when the idle queue at `index` receives work.
    pub fn activate(&mut self, index: usize) {
        let queue = &mut self.queues[index];
        queue.served_until = queue.served_until.max(self.virtual_time);
    }

    /// Must be called when the backlogged queue at `index` becomes eligible again. It keeps credit
    /// for one run at most.
    pub fn catch_up(&mut self, index: usize) {
        let queue = &mut self.queues[index];
        queue.served_until =
            queue.served_until.max(self.virtual_time.saturating_sub(queue.cost_per_run));
    }

    /// Returns the one of `indexes` whose next run has the earliest virtual finish time.
    pub fn select_queue(&self, indexes: impl Iterator<Item = usize>) -> Option<usize> {
        let get_finish_time =
            |index: usize| self.queues[index].served_until + self.queues[index].cost_per_run;
        indexes.min_by_key(|index| (get_finish_time(*index), *index))
    }

    /// Returns how many of `slot_count` free slots the queue at `index` may take in one contended
    /// grant.
    pub fn limit_grant(&self, index: usize, slot_count: usize) -> usize {
        slot_count.div_ceil(self.queues[index].cost_per_run as usize)
    }

    pub fn record_grant(&mut self, index: usize, run_count: usize, is_contended: bool) {
        let queue = &mut self.queues[index];
        let started_at = queue.served_until;
        queue.served_until += run_count as u64 * queue.cost_per_run;
        // An uncontended grant does not count against the queue later.
        let new_virtual_time = if is_contended { started_at } else { queue.served_until };
        self.virtual_time = self.virtual_time.max(new_virtual_time);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn queues_are_served_by_weight_without_credit_for_idle_time() {
        let mut scheduler = Scheduler::new([QueueClass::Children, QueueClass::Roots].into_iter());
        scheduler.record_grant(0, 1_000, false);
        scheduler.activate(1);
        let mut grant_one_slot = || {
            let index = scheduler.select_queue(0..2).unwrap();
            scheduler.record_grant(index, 1, true);
            index
        };
        assert_eq!([(); 10].map(|()| grant_one_slot()), [0, 0, 0, 0, 1, 0, 0, 0, 0, 1]);
    }
}
