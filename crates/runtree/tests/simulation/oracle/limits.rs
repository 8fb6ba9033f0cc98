//! The invariants of concurrency limits. Every limit in the workload is 1.

use runtree::{RunId, Status};
use runtree_core::{Id, Run};

use super::{Oracle, describe_run};

impl Oracle {
    /// Lists the runs of `activity` that are running or suspended, or pending after a suspension.
    fn list_permit_holders(&self, activity: &str) -> impl Iterator<Item = &Run> {
        self.runs.values().filter(move |run| {
            let is_woken = run.status == Status::Pending && self.has_been_suspended(run.id);
            *run.activity == *activity && (run.status == Status::Running || is_woken)
        })
    }

    fn is_ancestor(&self, ancestor: Id, run: &Run) -> bool {
        let get_parent = |run: &Run| Some(&self.runs[&run.parent?.id]);
        std::iter::successors(get_parent(run), |run| get_parent(run)).any(|run| run.id == ancestor)
    }

    /// Checks an attempt whose code is executing. With a limit of 1, every other running run of its
    /// activity must be an ancestor that has delegated its permit.
    pub fn check_permit(&mut self, run: RunId, attempt: u32) {
        let run = &self.runs[&run.to_raw()];
        if run.is_current_attempt(attempt) && run.get_limit_key().is_some() {
            let is_conflicting =
                |other: &&Run| other.id != run.id && !self.is_ancestor(other.id, run);
            let conflicting_run =
                self.list_permit_holders(&run.activity).find(is_conflicting).map(describe_run);
            check_invariant!(
                self,
                conflicting_run.is_none(),
                "{} exceeded its limit, running concurrently with {conflicting_run:?}",
                describe_run(run)
            );
        }
    }

    pub(super) fn check_concurrency_limits(&mut self) {
        for activity in ["limited", "other-limited", "limited-workflow"] {
            // A limit is reentrant, so only the holders without an ancestor among them count.
            let holders = Vec::from_iter(self.list_permit_holders(activity));
            let is_outermost =
                |run: &&&Run| !holders.iter().any(|other| self.is_ancestor(other.id, run));
            let outermost_runs = Vec::from_iter(holders.iter().filter(is_outermost));
            check_invariant!(
                self,
                outermost_runs.len() <= 1,
                "`{activity}` exceeded its limit of 1 with {:?}",
                Vec::from_iter(outermost_runs.iter().map(|run| describe_run(run)))
            );
        }
        let is_from_bounded_trigger = |run: &Run| {
            run.metadata()
                .trigger_origin
                .as_ref()
                .is_some_and(|trigger_origin| &*trigger_origin.trigger == "odd")
        };
        let bounded_count = self
            .runs
            .values()
            .filter(|run| !run.status.is_final() && is_from_bounded_trigger(run))
            .count();

        check_invariant!(
            self,
            bounded_count <= 1,
            "expected at most 1 active run of the trigger `odd`, got {bounded_count}"
        );
    }
}
