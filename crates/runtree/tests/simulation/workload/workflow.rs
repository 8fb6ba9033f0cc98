//! Random workflows of steps, sleeps, signals, waits and children, which are safe to replay.

use std::time::Duration;

use runtree::{Activity, RunId};
use serde::{Deserialize, Serialize};

use crate::sample_bernoulli;

/// An activity that executes a [`Workflow`], and returns its attempt number.
type WorkflowActivity = Activity<Workflow, u32>;

const BACKOFF: Duration = Duration::from_millis(30);
pub const ACTIVITIES: [WorkflowActivity; 5] = [
    Activity::new("workflow").attempts(2).backoff(BACKOFF),
    Activity::new("eager-workflow").attempts(2).backoff(BACKOFF).suspend_after(Duration::ZERO),
    Activity::new("delayed-workflow").suspend_after(Duration::from_millis(100)),
    Activity::new("at-most-once-workflow").recoveries(0),
    Activity::new("limited-workflow").limit(1).suspend_after(Duration::ZERO),
];
const AT_MOST_ONCE_INDEX: usize = 3;
const LIMITED_INDEX: usize = 4;

/// The names of steps, and of the signals from clients. Concurrent operations have different ones.
pub const OPERATION_NAMES: [&str; 3] = ["a", "b", "c"];
/// The name of the signals between a parent and its children.
pub const PEER_SIGNAL_NAME: &str = "peer";
/// The inbox to which workflows push. Nothing consumes its items.
pub const WORKFLOW_INBOX: &str = "effects";
/// More children than a suspended run's wake conditions list.
const WIDE_CHILD_COUNT: usize = 36;

/// `id` is random, and identifies the workflow to the oracle.
#[derive(Clone, Serialize, Deserialize)]
pub struct Workflow {
    pub id: u32,
    /// Executed in order. The operations of one stage are concurrent.
    pub stages: Vec<Vec<Operation>>,
    /// The field that a deploy adds to the input.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_added_field: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Operation {
    pub id: u32,
    pub action: Action,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Action {
    /// A step whose first `failure_count` executions fail.
    Step {
        name: String,
        duration_ms: u64,
        failure_count: u32,
        is_failure_handled: bool,
    },
    Sleep {
        duration_ms: u64,
    },
    WaitForSignal {
        name: String,
        timeout_ms: Option<u64>,
    },
    /// Signals the last child that was started or, if there is none, the parent.
    SendSignal,
    Start {
        children: RunBatch,
        is_detached: bool,
    },
    /// Waits for the children that were started.
    Wait {
        is_for_any: bool,
        timeout_ms: Option<u64>,
    },
    WaitForOtherTree(RunId<u32>),
    QueueAfterOtherTree(RunId<u32>),
    Push,
    /// With `changes_input`, an attempt that begins after the deploy adds a field to each input.
    Call {
        children: RunBatch,
        is_failure_handled: bool,
        changes_input: bool,
    },
    QueueCompensation(Workflow),
    /// Fails the first `failure_count` attempts that reach it.
    Fail {
        failure_count: u32,
    },
}

/// Workflows that are submitted together.
#[derive(Clone, Serialize, Deserialize)]
pub struct RunBatch {
    activity_index: usize,
    pub timeout_ms: Option<u64>,
    pub workflows: Vec<Workflow>,
}

/// The `index`-th signal of one name from `sender`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SignalValue {
    pub sender: String,
    pub index: u32,
}

impl RunBatch {
    pub fn get_activity(&self) -> WorkflowActivity {
        ACTIVITIES[self.activity_index]
    }
}

impl Workflow {
    pub fn count_signal_waits(&self, signal_name: &str) -> usize {
        let is_match = |operation: &&Operation| match &operation.action {
            Action::WaitForSignal { name, .. } => name == signal_name,
            _ => false,
        };
        self.stages.iter().flatten().filter(is_match).count()
    }
}

/// What a generated workflow may do.
#[derive(Clone, Copy, Default)]
pub struct Generator {
    /// The number of levels of descendants.
    pub depth: u32,
    /// A client sends a signal for each of its waits, so they need no timeout.
    pub has_client_signals: bool,
    pub other_root_id: Option<RunId<u32>>,
}

fn generate_duration_ms() -> u64 {
    fastrand::choice([1, 30, 300, 900]).unwrap()
}

fn generate_timeout_ms(per_mille: u32) -> Option<u64> {
    sample_bernoulli(per_mille).then(|| fastrand::choice([100, 300, 900]).unwrap())
}

impl Generator {
    pub fn generate_batch(self, workflow_count: usize) -> RunBatch {
        // A limited workflow waits for no run, so it cannot deadlock.
        let may_be_limited = self.depth == 0 && !self.has_client_signals;
        let activity_index = match fastrand::u8(..12) {
            0 => AT_MOST_ONCE_INDEX,
            1 | 2 if may_be_limited => LIMITED_INDEX,
            _ => fastrand::usize(..AT_MOST_ONCE_INDEX),
        };
        let workflows = (0..workflow_count).map(|_| self.generate_workflow()).collect();
        RunBatch { activity_index, timeout_ms: generate_timeout_ms(150), workflows }
    }

    fn generate_workflow(self) -> Workflow {
        let stage_count = fastrand::u32(1..4 + 3 * u32::from(self.has_client_signals));
        let mut stages = Vec::new();
        for _ in 0..stage_count {
            let name = fastrand::choice(OPERATION_NAMES).unwrap();
            let mut actions = vec![self.generate_action(name)];
            let has_started_children = matches!(actions[0], Action::Start { .. });
            for other_name in OPERATION_NAMES {
                if other_name != name && sample_bernoulli(150) {
                    actions.push(self.generate_leaf_action(other_name));
                }
            }
            let is_input_changed = matches!(actions[0], Action::Call { changes_input: true, .. });
            stages.push(actions);
            // The replay after the failure finds children that are running, or have another input.
            if (has_started_children || is_input_changed) && sample_bernoulli(300) {
                stages.push(vec![Action::Fail { failure_count: 2 }]);
            }
            if has_started_children && sample_bernoulli(300) {
                stages.push(vec![Action::SendSignal]);
            }
            if has_started_children && sample_bernoulli(700) {
                stages.push(vec![generate_wait()]);
            }
        }
        let to_operation = |action| Operation { id: fastrand::u32(..), action };
        let to_stage = |actions: Vec<_>| actions.into_iter().map(to_operation).collect();
        let stages = stages.into_iter().map(to_stage).collect();
        Workflow { id: fastrand::u32(..), stages, has_added_field: false }
    }

    /// Generates an action that involves no other run, and may be concurrent with any other.
    fn generate_leaf_action(self, name: &str) -> Action {
        match fastrand::u8(..if self.has_client_signals { 8 } else { 5 }) {
            0..3 => Action::Step {
                name: name.into(),
                duration_ms: fastrand::choice([0, 30, 300]).unwrap(),
                failure_count: fastrand::choice([0, 0, 0, 1, 2]).unwrap(),
                is_failure_handled: sample_bernoulli(600),
            },
            3 | 4 => Action::Sleep { duration_ms: generate_duration_ms() },
            _ => Action::WaitForSignal { name: name.into(), timeout_ms: generate_timeout_ms(500) },
        }
    }

    fn generate_action(self, name: &str) -> Action {
        let child = Self { depth: self.depth.saturating_sub(1), ..Self::default() };
        match fastrand::u8(..if self.depth == 0 { 10 } else { 20 }) {
            0 | 1 => Action::Fail { failure_count: fastrand::u32(1..4) },
            2 => Action::SendSignal,
            3 => Action::WaitForSignal {
                name: PEER_SIGNAL_NAME.into(),
                timeout_ms: generate_timeout_ms(1_000),
            },
            10..14 => {
                let children = if sample_bernoulli(30) {
                    generate_wide_batch()
                } else {
                    child.generate_batch(fastrand::usize(1..4))
                };
                Action::Start { children, is_detached: sample_bernoulli(150) }
            }
            14..17 => {
                let children = child.generate_batch(fastrand::choice([1, 1, 2]).unwrap());
                // Any unmatched at-most-once child is a mismatch, so the order may pair wrong ones.
                let changes_input =
                    children.activity_index != AT_MOST_ONCE_INDEX && sample_bernoulli(600);
                Action::Call { children, is_failure_handled: sample_bernoulli(300), changes_input }
            }
            17 => Action::QueueCompensation(Self::default().generate_workflow()),
            18 => generate_wait(),
            4 | 19 if let Some(id) = self.other_root_id => Action::WaitForOtherTree(id),
            5 if let Some(id) = self.other_root_id => Action::QueueAfterOtherTree(id),
            6 if sample_bernoulli(500) => Action::Push,
            _ => self.generate_leaf_action(name),
        }
    }
}

fn generate_wait() -> Action {
    Action::Wait { is_for_any: sample_bernoulli(500), timeout_ms: generate_timeout_ms(400) }
}

/// Generates many children, of which a few sleep.
fn generate_wide_batch() -> RunBatch {
    let generate_workflow = |_| {
        let action = Action::Sleep { duration_ms: generate_duration_ms() };
        let stage =
            sample_bernoulli(150).then(|| vec![Operation { id: fastrand::u32(..), action }]);
        Workflow { id: fastrand::u32(..), stages: Vec::from_iter(stage), has_added_field: false }
    };
    let workflows = (0..WIDE_CHILD_COUNT).map(generate_workflow).collect();
    RunBatch { activity_index: 0, timeout_ms: None, workflows }
}
