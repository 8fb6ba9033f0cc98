//! The workload of the fault tests: run trees of several shapes whose final statuses are known in
//! advance. Every attempt records its start, its return and its waits in the event log.

use std::{io::Write, path::Path, time::Duration};

use runtree::{Activity, Context, Outcome, Permanent, Result, RunId, Status, When, Worker};
use serde::{Deserialize, Serialize};

use crate::EVENT_LOG_FILE;

/// Its output is the number of the attempt that succeeded.
pub const MIXED_ACTIVITY: Activity<Task, u32> =
    Activity::new("mixed").attempts(2).backoff(Duration::from_millis(20)).recoveries(1_000);

/// Longer than the default `park_after`, so that the queued children go to a deferred exchange.
const SLOW_TASK_DURATION_MS: u64 = 700;
/// Exclusive upper bound of the random duration of every other task.
const MAX_TASK_DURATION_MS: u64 = 15;

/// The input of one run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Task {
    /// Unique among all runs. A child's name is its parent's name, a dot and its index.
    pub name: String,
    pub kind: TaskKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TaskKind {
    /// Has no children.
    Leaf,
    /// Starts four `Leaf` children and waits for them.
    FanOut,
    /// Calls one `FanOut` child.
    Call,
    /// Queues one child for each `When` condition, and succeeds.
    Succeed,
    /// Queues the same children as `Succeed`, and fails permanently.
    Fail,
    /// Like `Succeed`, but sleeps for `SLOW_TASK_DURATION_MS`.
    Slow,
    /// Like `Succeed`, but its first attempt fails.
    FailFirstAttempt,
    /// Runs until it is cancelled. Its submitter queues one child for each `When` condition.
    Hang,
}

/// One line of the event log.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    AttemptStarted {
        task_name: String,
        run_id: RunId,
        attempt: u32,
    },
    /// An attempt's code has returned. If `attempt` is `None`, the run is about to be cancelled.
    AttemptReturned {
        task_name: String,
        attempt: Option<u32>,
    },
    /// A wait for the task has returned.
    OutcomeObserved {
        task_name: String,
        status: Status,
        output: Option<u32>,
    },
}

impl Event {
    pub fn from_outcome(task: &Task, outcome: &Outcome<u32>) -> Self {
        let output = if let Outcome::Succeeded(output) = outcome { Some(*output) } else { None };
        Self::OutcomeObserved { task_name: task.name.clone(), status: outcome.status(), output }
    }

    /// Appends the event with a single write, so that the file holds the events of all processes
    /// in real-time order.
    pub fn append_to(&self, path: impl AsRef<Path>) {
        let line = serde_json::to_string(self).unwrap() + "\n";
        let mut file = std::fs::File::options().create(true).append(true).open(path).unwrap();
        file.write_all(line.as_bytes()).unwrap();
    }
}

impl Task {
    /// Returns each child with its condition, which is `None` unless the child is queued.
    pub fn build_children(&self) -> Vec<(Self, Option<When>)> {
        let kinds_and_conditions = match self.kind {
            TaskKind::Leaf => vec![],
            TaskKind::FanOut => vec![(TaskKind::Leaf, None); 4],
            TaskKind::Call => vec![(TaskKind::FanOut, None)],
            _ => When::ALL.iter().map(|when| (TaskKind::Leaf, Some(*when))).collect(),
        };
        let mut children = Vec::new();
        for (index, (kind, condition)) in kinds_and_conditions.into_iter().enumerate() {
            children.push((Self { name: format!("{}.{index}", self.name), kind }, condition));
        }
        children
    }

    /// Returns the final status of the task's run, provided that it is not skipped.
    pub fn get_expected_status(&self) -> Status {
        match self.kind {
            TaskKind::Fail => Status::Failed,
            TaskKind::Hang => Status::Cancelled,
            _ => Status::Succeeded,
        }
    }
}

pub fn register_activities(worker: Worker) -> Worker {
    worker.register(MIXED_ACTIVITY, async |cx, task| {
        let attempt = cx.attempt();
        Event::AttemptStarted { task_name: task.name.clone(), run_id: cx.id(), attempt }
            .append_to(EVENT_LOG_FILE);
        let result = execute_task(&cx, &task).await;
        Event::AttemptReturned { task_name: task.name, attempt: Some(attempt) }
            .append_to(EVENT_LOG_FILE);
        result.map(|()| attempt)
    })
}

async fn execute_task(cx: &Context, task: &Task) -> Result {
    if task.kind == TaskKind::Hang {
        std::future::pending().await
    }
    let mut started_children = Vec::new();
    for (child, condition) in task.build_children() {
        if let Some(condition) = condition {
            cx.queue(MIXED_ACTIVITY, child).when(condition).await?;
        } else if task.kind == TaskKind::Call {
            let output = cx.call(MIXED_ACTIVITY, child.clone()).await?;
            Event::from_outcome(&child, &Outcome::Succeeded(output)).append_to(EVENT_LOG_FILE);
        } else {
            let child_id = cx.start(MIXED_ACTIVITY, child.clone()).await?;
            started_children.push((child_id, child));
        }
    }
    for (child_id, child) in started_children {
        let outcome = cx.wait(child_id).await?;
        Event::from_outcome(&child, &outcome).append_to(EVENT_LOG_FILE);
    }
    let duration_ms = match task.kind {
        TaskKind::Slow => SLOW_TASK_DURATION_MS,
        _ => fastrand::u64(..MAX_TASK_DURATION_MS),
    };
    tokio::time::sleep(Duration::from_millis(duration_ms)).await;
    match task.kind {
        TaskKind::Fail => Result::<()>::Err("told to fail".into()).permanent(),
        TaskKind::FailFirstAttempt if cx.attempt() == 1 => Err("told to fail".into()),
        _ => Ok(()),
    }
}
