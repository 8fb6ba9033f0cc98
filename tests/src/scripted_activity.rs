//! Test activities that interpret their input as a script of [`Step`]s.
//!
//! The samples in `tests/formats` and the Python tests contain the activity names and the JSON
//! names of the steps, so those strings must not change.

use std::{io::Write, path::Path, time::Duration};

use futures_util::future::BoxFuture;
use runtree::{Activity, Context, Json, Result, RunId, Status, When, Worker};
use rustix::process::{Signal, getpid, kill_process};
use serde::{Deserialize, Serialize};

use crate::EVENT_LOG_FILE;

/// The output lists the statuses that the script's waits returned.
pub type ScriptedActivity = Activity<Vec<Step>, Vec<Status>>;

/// Has default settings. Steps create their children with it, unless they name another activity.
pub const SCRIPTED_ACTIVITY: ScriptedActivity = Activity::new("play").external();
/// A second activity with default settings, for routing runs to another worker. It is not external.
pub const SECONDARY_ACTIVITY: ScriptedActivity = Activity::new("special");
pub const THREE_ATTEMPTS: ScriptedActivity =
    Activity::new("retried").external().attempts(3).backoff(Duration::from_millis(50));
/// Executes at most once.
pub const NO_RECOVERY: ScriptedActivity = Activity::new("fragile").recoveries(0);
pub const ONE_RECOVERY: ScriptedActivity = Activity::new("brittle").recoveries(1);
pub const CONCURRENCY_LIMITED: ScriptedActivity = Activity::new("two-at-once").limit(2);
pub const RATE_LIMITED: ScriptedActivity = Activity::new("paced").rate(20, Duration::from_secs(1));
/// Has one permit for each value of [`KeyedScript::key`].
pub const KEY_LIMITED: Activity<KeyedScript, Vec<Status>> =
    Activity::new("one-each").limit_per(1, "input.key");
/// Calls itself to the depth in its input, and returns that depth.
pub const RECURSIVE_ACTIVITY: Activity<u32, u32> = Activity::new("descend");
pub const ECHO: Activity<Json, Json> = Activity::new("echo").external();
pub const ADD_FIVE: Activity<i64, i64> =
    Activity::new("add-five").id("5add5add-0000-4000-8000-000000000005").external();

const FILE_POLL_INTERVAL: Duration = Duration::from_millis(20);
const CHILD_TIMEOUT: Duration = Duration::from_millis(100);

/// One instruction of a script.
///
/// A barrier is a file in the working directory. The test releases it by creating the file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Step {
    /// Appends this event to the event log.
    #[serde(rename = "Mark")]
    RecordEvent(String),
    /// Keeps its slot until the test releases this barrier.
    #[serde(rename = "Gate")]
    WaitForBarrier(String),
    /// Blocks its thread until the test releases this barrier.
    #[serde(rename = "Block")]
    BlockOnBarrier(String),
    Fail,
    Panic,
    PanicWith(String),
    /// Sends SIGKILL to the worker process.
    #[serde(rename = "Abort")]
    KillProcess,
    /// Executes these steps in the first attempt only.
    #[serde(rename = "AtFirst")]
    InFirstAttempt(Vec<Step>),
    Start(Vec<Step>),
    /// Starts a child with a timeout of 100 ms.
    #[serde(rename = "StartTimed")]
    StartWithTimeout(Vec<Step>),
    StartDetached(Vec<Step>),
    /// Makes this many concurrent calls of [`ADD_FIVE`].
    #[serde(rename = "Fan")]
    FanOut(i64),
    /// Writes this message to the run's log, and to the process's log inside a new `tracing` span.
    #[serde(rename = "Say")]
    Log(String),
    /// Cancels the most recently started child.
    Cancel,
    /// Waits for the children that were started since the previous `Wait`.
    Wait,
    WaitFor(RunId),
    Call(Vec<Step>),
    /// Calls [`KEY_LIMITED`] for all of these inputs concurrently.
    CallKeyed(Vec<KeyedScript>),
    StartKeyed(KeyedScript),
    QueueKeyed(KeyedScript),
    Queue(When, Vec<Step>),
    SleepMs(u64),
    /// Executes both scripts concurrently.
    Join(Vec<Step>, Vec<Step>),
    /// Executes the script, and drops its future after this many milliseconds.
    OuterTimeoutMs(u64, Vec<Step>),
    WaitOnParent,
    /// Waits on the run whose id the test writes to this file.
    WaitOnIdInFile(String),
}

/// The input of [`KEY_LIMITED`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KeyedScript {
    pub key: String,
    pub steps: Vec<Step>,
}

impl KeyedScript {
    pub fn new(key: &str, steps: impl Into<Vec<Step>>) -> Self {
        Self { key: key.into(), steps: steps.into() }
    }
}

pub fn record_event(event: &str) -> Step {
    Step::RecordEvent(event.into())
}

pub fn wait_for_barrier(name: &str) -> Step {
    Step::WaitForBarrier(name.into())
}

/// Returns steps that queue one child for each condition. Each child records the name of its
/// condition: `success`, `failure` or `always`.
pub fn queue_conditional_children() -> Vec<Step> {
    let queue_child = |when: When| Step::Queue(when, vec![record_event(&when.to_string())]);
    [When::Success, When::Failure, When::Always].map(queue_child).into()
}

pub fn register_activities(mut worker: Worker) -> Worker {
    for activity in [
        SCRIPTED_ACTIVITY,
        SECONDARY_ACTIVITY,
        THREE_ATTEMPTS,
        NO_RECOVERY,
        ONE_RECOVERY,
        CONCURRENCY_LIMITED,
        RATE_LIMITED,
    ] {
        worker = worker.register(activity, execute_script);
    }
    worker
        .register(KEY_LIMITED, |cx, script| execute_script(cx, script.steps))
        .register(ECHO, async |_, value| Ok(value))
        .register(ADD_FIVE, async |_, number| Ok(number + 5))
        .register(RECURSIVE_ACTIVITY, async |cx, depth| match depth {
            0 => Ok(0),
            _ => Ok(cx.call(RECURSIVE_ACTIVITY, depth - 1).await? + 1),
        })
}

/// Boxes the future, which a recursive call requires.
fn execute_nested_script(
    cx: &Context,
    steps: Vec<Step>,
) -> BoxFuture<'static, Result<Vec<Status>>> {
    Box::pin(execute_script(cx.clone(), steps))
}

async fn execute_script(cx: Context, mut steps: Vec<Step>) -> Result<Vec<Status>> {
    let mut child_ids = Vec::new();
    let mut statuses = Vec::new();
    // `steps` is used as a stack, with the next step on top.
    steps.reverse();
    while let Some(step) = steps.pop() {
        match step {
            Step::RecordEvent(event) => {
                let mut event_log =
                    std::fs::File::options().create(true).append(true).open(EVENT_LOG_FILE)?;
                event_log.write_all(format!("{event}\n").as_bytes())?;
            }
            Step::WaitForBarrier(name) => {
                while !Path::new(&name).exists() {
                    tokio::time::sleep(FILE_POLL_INTERVAL).await;
                }
            }
            Step::BlockOnBarrier(name) => {
                while !Path::new(&name).exists() {
                    std::thread::sleep(FILE_POLL_INTERVAL);
                }
            }
            Step::Fail => return Err("told to fail".into()),
            Step::Panic => panic!("told to panic"),
            Step::PanicWith(message) => panic!("{message}"),
            Step::KillProcess => kill_process(getpid(), Signal::KILL)?,
            Step::InFirstAttempt(script) => {
                if cx.attempt() == 1 {
                    steps.extend(script.into_iter().rev());
                }
            }
            Step::Start(script) => child_ids.push(cx.start(SCRIPTED_ACTIVITY, script).await?),
            Step::StartWithTimeout(script) => {
                child_ids.push(cx.start(SCRIPTED_ACTIVITY, script).timeout(CHILD_TIMEOUT).await?);
            }
            Step::StartDetached(script) => {
                child_ids.push(cx.start(SCRIPTED_ACTIVITY, script).detached().await?);
            }
            Step::FanOut(call_count) => {
                cx.call_all(ADD_FIVE, 0..call_count).await?;
            }
            Step::Log(message) => {
                tracing::info_span!("saying").in_scope(|| tracing::warn!("{message}"));
                cx.log(message);
            }
            Step::Cancel => {
                let child_id = *child_ids.last().ok_or("the script has no child to cancel")?;
                cx.client().cancel(child_id).await?;
            }
            Step::Wait => {
                let outcomes = cx.wait_all(std::mem::take(&mut child_ids)).await?;
                statuses.extend(outcomes.iter().map(|outcome| outcome.status()));
            }
            Step::WaitFor(run_id) => statuses.push(cx.wait(run_id).await?.status()),
            Step::Call(script) => statuses.extend(cx.call(SCRIPTED_ACTIVITY, script).await?),
            Step::CallKeyed(scripts) => {
                cx.call_all(KEY_LIMITED, scripts).await?;
            }
            Step::StartKeyed(script) => child_ids.push(cx.start(KEY_LIMITED, script).await?),
            Step::QueueKeyed(script) => {
                cx.queue(KEY_LIMITED, script).await?;
            }
            Step::Queue(when, script) => {
                cx.queue(SCRIPTED_ACTIVITY, script).when(when).await?;
            }
            Step::SleepMs(duration_ms) => {
                tokio::time::sleep(Duration::from_millis(duration_ms)).await;
            }
            Step::Join(first_script, second_script) => {
                tokio::try_join!(
                    execute_nested_script(&cx, first_script),
                    execute_nested_script(&cx, second_script)
                )?;
            }
            Step::OuterTimeoutMs(timeout_ms, script) => {
                let execution = execute_nested_script(&cx, script);
                let _ = tokio::time::timeout(Duration::from_millis(timeout_ms), execution).await;
            }
            Step::WaitOnParent => {
                let parent_id = cx.parent_id().ok_or("the run has no parent to wait on")?;
                statuses.push(cx.wait(parent_id).await?.status());
            }
            Step::WaitOnIdInFile(file_name) => {
                let run_id: RunId = loop {
                    match std::fs::read_to_string(&file_name).unwrap_or_default().parse() {
                        Ok(run_id) => break run_id,
                        Err(_) => tokio::time::sleep(FILE_POLL_INTERVAL).await,
                    }
                };
                statuses.push(cx.wait(run_id).await?.status());
            }
        }
    }
    Ok(statuses)
}
