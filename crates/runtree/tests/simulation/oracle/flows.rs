//! The invariants of flows and triggers, which are checked once all work is complete.

use runtree::Status;
use runtree_core::{FlowRole, Run, schema::Item};

use super::{Oracle, decode_inline, describe_run};

impl Oracle {
    pub(super) fn check_flow(&mut self, run: &Run) {
        let Some(flow) = run.as_flow() else { return };
        let hooks: Vec<_> =
            self.list_children(run.id).filter(|child| &*child.activity == "hook").collect();
        let after_count = hooks
            .iter()
            .filter(|hook| hook.metadata().flow_role == Some(FlowRole::AfterHook))
            .count();
        let before_count = hooks.len() - after_count;
        let has_started = self.list_children(run.id).count() > hooks.len();
        // A retry may reuse the result of the `before` hook.
        let needs_before_hook = flow.plan.before.is_some() && run.retry_of.is_none();
        let min_before_count = usize::from(needs_before_hook && has_started);
        check_invariant!(
            self,
            after_count == 1 && (min_before_count..=1).contains(&before_count),
            "{} ran {before_count} before hooks and {after_count} after hooks",
            describe_run(run)
        );
        let done_count = self.count_done_items(run);
        let reported_count = run.progress.map(|progress| progress.done as usize);
        // A retry that stops at a failure may not have reached the items that succeeded earlier.
        let input = decode_inline::<serde_json::Value>(&run.input).unwrap();
        let on_failure = input["options"]["on_failure"].as_str();
        let is_partial = run.retry_of.is_some() && on_failure == Some("stop");
        check_invariant!(
            self,
            reported_count == Some(done_count)
                || (is_partial
                    && run.status == Status::Failed
                    && reported_count < Some(done_count)),
            "{} reports {reported_count:?} done items, expected {done_count}",
            describe_run(run)
        );
        if run.status == Status::Succeeded {
            let is_processed = |item: &u32| {
                let status = self.runs_by_input_id.get(item).map(|id| self.runs[id].status);
                status == Some(Status::Succeeded)
                    || (status == Some(Status::Failed) && on_failure == Some("ignore"))
            };
            let items: Vec<u32> = serde_json::from_value(input["items"].clone()).unwrap();
            check_invariant!(
                self,
                items.iter().all(is_processed),
                "{} has an item that did not succeed",
                describe_run(run)
            );
        }
    }

    /// Counts the items that have succeeded in the flow run `run`, or in the runs that it retries.
    fn count_done_items(&self, run: &Run) -> usize {
        let batches = self.list_children(run.id).filter(|child| child.is_built_in());
        let items = batches.flat_map(|batch| self.list_children(batch.id));
        let own_count = items
            .filter(|item| &*item.activity == "item" && item.status == Status::Succeeded)
            .count();
        own_count + run.retry_of.map_or(0, |id| self.count_done_items(&self.runs[&id]))
    }

    pub(super) fn check_triggers(&mut self, stored_items: &[Item]) {
        for item in self.pushed_items.clone() {
            let run = self.runs_by_input_id.get(&item).map(|id| &self.runs[id]);
            let mut copies = stored_items.iter().filter(|stored| stored.value.decode() == Ok(item));
            let stored_item = copies.next();
            let trigger = run
                .and_then(|run| run.metadata().trigger_origin.as_ref())
                .map(|trigger_origin| &*trigger_origin.trigger);
            let is_routed_correctly =
                trigger.is_none_or(|name| name == ["even", "odd"][item as usize % 2]);
            let is_accounted_for = match (run, stored_item) {
                (Some(run), Some(stored_item)) => {
                    stored_item.dead_letter_reason.is_some() && run.status != Status::Succeeded
                }
                (Some(run), None) => trigger.is_some() || run.status == Status::Succeeded,
                (None, stored_item) => stored_item.is_some(),
            };
            check_invariant!(
                self,
                is_routed_correctly && is_accounted_for && copies.next().is_none(),
                "item {item} is misrouted, lost or duplicated: run {:?}, \
                 stored item {stored_item:?}",
                run.map(describe_run)
            );
        }
        let mut scheduled_times: Vec<_> = self
            .runs
            .values()
            .filter_map(|run| run.metadata().trigger_origin.as_ref()?.scheduled_at)
            .collect();
        scheduled_times.sort_unstable();
        check_invariant!(
            self,
            scheduled_times.windows(2).all(|pair| pair[1] - pair[0] == 1_000),
            "expected scheduled times 1000 ms apart, got {scheduled_times:?}"
        );
    }
}
