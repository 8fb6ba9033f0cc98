//! Deadlock detection on a wait-for graph with AND and OR edges.
//!
//! A node is a run or a limit's key. It can proceed once any of its alternatives can, and an
//! alternative can once all of its targets have ended. A run's alternatives are its outstanding
//! waits, since any one of them may let it continue. A key's alternatives are its holders.

use std::{collections::VecDeque, sync::Arc};

pub use crate::schema::{VictimPriority, WaitSet};
use crate::{
    schema::{LimiterState, Run},
    types::{Code, HashMap, HashSet, Id, Problem, Status},
};

/// The maximum number of runs that a deadlock's message names.
const MAX_DESCRIBED_RUNS: usize = 12;

/// A cycle that only a failure can end.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Deadlock {
    pub victim: Id,
    /// The victim's wait on this run fails.
    pub target: Id,
    pub error: Problem,
}

struct Node {
    /// `None` for a limit's key.
    run: Option<Arc<Run>>,
    /// Empty if it is not blocked.
    alternatives: Vec<Vec<Id>>,
}

impl Node {
    /// Orders the candidates for a cycle's victim. `None` if this node cannot be one.
    fn get_rank(&self) -> Option<(VictimPriority, u32, Id)> {
        let run = self.run.as_ref()?;
        let priority = run.get_wait_set()?.priority;
        (priority != VictimPriority::Never).then_some((priority, run.depth, run.id))
    }
}

/// The part of the wait-for graph that the caller has loaded.
#[derive(Default)]
pub struct WaitGraph {
    /// A run that is not here counts as not blocked.
    nodes: HashMap<Id, Node>,
    /// Runs that hold a permit, and those of them that could delegate it.
    holders: HashSet<Id>,
    potential_delegators: HashSet<Id>,
}

impl WaitGraph {
    pub fn contains(&self, id: Id) -> bool {
        self.nodes.contains_key(&id)
    }

    /// Adds a limit's key, with the record of the run of each permit. Call it before
    /// [`WaitGraph::add_run`] for a run that waits for that key. Returns the runs that it depends
    /// on.
    pub fn add_limit(
        &mut self,
        key: Id,
        max_running: Option<u32>,
        state: &LimiterState,
        holders: &[Option<Arc<Run>>],
    ) -> Vec<Id> {
        let is_full =
            max_running.is_some_and(|running| state.count_available_permits(running) == 0);
        let holder_ids: Vec<_> = if is_full {
            state.permits.iter().map(|permit| permit.run_id).collect()
        } else {
            Vec::new()
        };
        self.holders.extend(&holder_ids);
        let delegator_ids = state.collect_delegator_ids();
        let waiting_ids = holders.iter().flatten().filter(|run| run.is_waiting).map(|run| run.id);
        self.potential_delegators.extend(waiting_ids.filter(|id| !delegator_ids.contains(id)));
        let alternatives = holder_ids.iter().map(|id| vec![*id]).collect();
        self.nodes.insert(key, Node { run: None, alternatives });
        holder_ids
    }

    /// Returns the nodes that the run depends on.
    pub fn add_run(&mut self, run: Arc<Run>) -> Vec<Id> {
        let alternatives = match (run.get_limit_key(), run.parent) {
            _ if run.is_cancel_requested => Vec::new(),
            (_, Some(parent)) if run.status == Status::Deferred => vec![vec![parent.id]],
            (Some(key), _) if run.is_waiting_for_permit() => {
                let can_delegate = |(limiter_id, delegator_id): &(Id, Id)| {
                    *limiter_id == key && self.potential_delegators.contains(delegator_id)
                };
                let is_admissible = self.holders.contains(&run.id)
                    || run.metadata().delegators.iter().any(can_delegate);
                if is_admissible { Vec::new() } else { vec![vec![key]] }
            }
            _ => run.get_wait_set().map(|waits| waits.targets.clone()).unwrap_or_default(),
        };
        let dependencies = alternatives.concat();
        self.nodes.insert(run.id, Node { run: Some(run), alternatives });
        dependencies
    }

    /// The nodes that can never proceed, found by propagating progress from the unblocked ones.
    fn find_stuck_nodes(&self) -> HashSet<Id> {
        let blocked_nodes = self.nodes.iter().filter(|(_, node)| !node.alternatives.is_empty());
        let mut stuck: HashSet<Id> = blocked_nodes.clone().map(|(id, _)| *id).collect();
        // For each alternative, its node and its number of stuck targets.
        let mut counters = Vec::new();
        let mut dependents = HashMap::<Id, Vec<usize>>::default();
        let mut unblocked = Vec::new();
        for (id, node) in blocked_nodes {
            for targets in &node.alternatives {
                let mut stuck_count = 0;
                for target in targets.iter().filter(|target| stuck.contains(target)) {
                    dependents.entry(*target).or_default().push(counters.len());
                    stuck_count += 1;
                }
                counters.push((*id, stuck_count));
                if stuck_count == 0 {
                    unblocked.push(*id);
                }
            }
        }
        while let Some(id) = unblocked.pop() {
            stuck.remove(&id);
            for index in dependents.remove(&id).unwrap_or_default() {
                let (dependent, stuck_count) = &mut counters[index];
                *stuck_count -= 1;
                if *stuck_count == 0 {
                    unblocked.push(*dependent);
                }
            }
        }
        stuck
    }

    /// The shortest cycle of stuck nodes on which `victim` has the highest rank, by breadth-first
    /// search. It starts with `victim`. All processes thus agree on each cycle's victim.
    fn find_cycle(&self, victim: Id, stuck: &HashSet<Id>) -> Option<Vec<Id>> {
        let victim_rank = Some(self.nodes.get(&victim)?.get_rank()?);
        let mut predecessors = HashMap::<Id, Id>::default();
        let mut queue = VecDeque::from([victim]);
        while let Some(id) = queue.pop_front() {
            for target in self.nodes[&id].alternatives.iter().flatten() {
                if *target == victim {
                    let mut cycle: Vec<_> =
                        std::iter::successors(Some(id), |id| predecessors.get(id).copied())
                            .collect();
                    cycle.reverse();
                    return Some(cycle);
                }
                if stuck.contains(target)
                    && self.nodes[target].get_rank() < victim_rank
                    && !predecessors.contains_key(target)
                {
                    predecessors.insert(*target, id);
                    queue.push_back(*target);
                }
            }
        }
        None
    }

    fn describe_cycle(&self, cycle: &[Id]) -> String {
        let runs = Vec::from_iter(cycle.iter().filter_map(|id| self.nodes[id].run.as_deref()));
        let describe_run = |run: &Run| format!("`{}` (run {})", run.activity, run.id);
        let mut steps = Vec::new();
        for (index, run) in runs.iter().enumerate().take(MAX_DESCRIBED_RUNS) {
            let relation = match run.status {
                Status::Deferred => "is queued after",
                Status::Pending => "needs the limit key held by",
                _ => "waits on",
            };
            steps.push(format!("{relation} {}", describe_run(runs[(index + 1) % runs.len()])));
        }
        if runs.len() > MAX_DESCRIBED_RUNS {
            steps.push(format!("leads back to the first in {} steps", runs.len() - steps.len()));
        }
        format!("{} {}", describe_run(runs[0]), steps.join(", which "))
    }

    /// Returns the suspended runs in the graph.
    pub fn list_suspended_ids(&self) -> Vec<Id> {
        let runs = self.nodes.values().filter_map(|node| node.run.as_ref());
        runs.filter(|run| run.is_suspended()).map(|run| run.id).collect()
    }

    /// The deadlocks whose victim is among `candidates`.
    pub fn find_deadlocks(&self, candidates: &[Id]) -> Vec<Deadlock> {
        let stuck = self.find_stuck_nodes();
        let find_deadlock = |victim: &Id| {
            let cycle = self.find_cycle(*victim, &stuck)?;
            let error =
                Code::Deadlock.with_message(format!("deadlock: {}", self.describe_cycle(&cycle)));
            Some(Deadlock { victim: *victim, target: *cycle.get(1)?, error })
        };
        candidates.iter().filter(|id| stuck.contains(id)).filter_map(find_deadlock).collect()
    }
}
