//! Random run trees of starts, calls, waits and queued children, with limits and wait cycles.

use std::{sync::Arc, time::Duration};

use runtree::{Activity, Client, Context, Result, RunId, When};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::{check_and_maybe_cancel, start_attempt};
use crate::{
    FAULT_PERIOD_MS, LEASE_MS, Simulation, generate_duration, process::Process, sample_bernoulli,
};

/// The timeout of a child or a wait, chosen so that some sleeps are shorter and some longer.
const CHILD_TIMEOUT: Duration = Duration::from_millis(200);

/// The probability that an attempt's outcome is delayed until the next attempt is running, in
/// thousandths. Random faults rarely achieve that.
const LATE_OUTCOME_PER_MILLE: u32 = 10;
/// Long enough for another worker to reclaim an attempt and start the next one.
const MAX_STALL: Duration = Duration::from_millis(3 * LEASE_MS);
const STALL_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// An activity that executes a [`Plan`], and returns its attempt number.
type PlanActivity = Activity<Plan, u32>;

const NODE: PlanActivity =
    Activity::new("node").attempts(2).backoff(Duration::from_millis(30)).recoveries(2);
const LIMITED: PlanActivity = Activity::new("limited").limit(1);
const OTHER_LIMITED: PlanActivity = Activity::new("other-limited").limit(1);
const AT_MOST_ONCE: PlanActivity = Activity::new("at-most-once").recoveries(0);
pub const ACTIVITIES: [PlanActivity; 4] = [NODE, LIMITED, OTHER_LIMITED, AT_MOST_ONCE];

/// The steps of one run. `id` is random, and identifies the run to the oracle.
#[derive(Clone, Serialize, Deserialize)]
pub struct Plan {
    pub id: u32,
    steps: Vec<Step>,
}

#[derive(Clone, Serialize, Deserialize)]
enum Step {
    Sleep(u64),
    Fail,
    InFirstAttempt(Box<Step>),
    /// Starts a child without waiting for it.
    Start {
        child: Plan,
        delay_ms: u64,
        has_timeout: bool,
    },
    Call(Plan),
    CallAll(Vec<Plan>),
    CallLimited(Plan),
    /// Drops the call after this many milliseconds.
    CallLimitedWithOuterTimeout(Plan, u64),
    /// Starts a limited child, and waits for it with a timeout.
    WaitWithTimeout(Plan),
    CallAtMostOnce(Plan),
    /// This step and `WaitOnParent` can create a wait cycle.
    CallOtherLimited(Plan),
    WaitOnParent,
    Queue(When, Plan),
    Wait,
}

fn generate_plan(depth: u32, allows_cycles: bool) -> Plan {
    let steps =
        (0..fastrand::u32(..2 + 2 * depth)).map(|_| generate_step(depth, allows_cycles)).collect();
    Plan { id: fastrand::u32(..), steps }
}

fn generate_step(depth: u32, allows_cycles: bool) -> Step {
    let generate_child = || generate_plan(depth.saturating_sub(1), allows_cycles);
    if allows_cycles && sample_bernoulli(250) {
        return match fastrand::u8(..if depth == 0 { 1 } else { 3 }) {
            0 => Step::WaitOnParent,
            1 => Step::CallLimited(generate_child()),
            _ => Step::CallOtherLimited(generate_child()),
        };
    }
    match fastrand::u8(..if depth == 0 { 5 } else { 20 }) {
        0..3 => Step::Sleep(fastrand::choice([1, 30, 300, 900]).unwrap()),
        3 if sample_bernoulli(400) => Step::Fail,
        3 | 4 => Step::InFirstAttempt(Box::new(if sample_bernoulli(500) {
            Step::Fail
        } else {
            generate_step(depth, allows_cycles)
        })),
        5 | 6 => Step::Start {
            child: generate_child(),
            delay_ms: if sample_bernoulli(200) { 200 } else { 0 },
            has_timeout: sample_bernoulli(200),
        },
        7 | 8 => Step::Call(generate_child()),
        9 => Step::CallAll((0..3).map(|_| generate_child()).collect()),
        10 | 16 => Step::CallLimited(generate_child()),
        17 => Step::CallLimitedWithOuterTimeout(generate_child(), fastrand::u64(..400)),
        18 => Step::WaitWithTimeout(generate_child()),
        19 => Step::CallAtMostOnce(generate_child()),
        11..14 => Step::Queue(*fastrand::choice(When::ALL).unwrap(), generate_child()),
        _ => Step::Wait,
    }
}

pub async fn execute_plan(
    cx: Context,
    Plan { steps, .. }: Plan,
    process: Arc<Process>,
) -> Result<u32> {
    start_attempt(&cx, &process).await;
    let oracle = &process.simulation.oracle;
    let mut started_ids = Vec::new();
    for mut step in steps {
        while let Step::InFirstAttempt(inner_step) = step {
            step = if cx.attempt() == 1 { *inner_step } else { Step::Sleep(0) };
        }
        oracle.lock().check_permit(cx.id(), cx.attempt());
        match step {
            Step::Sleep(duration_ms) => sleep(Duration::from_millis(duration_ms)).await,
            Step::Fail | Step::InFirstAttempt(_) => return Err("injected failure".into()),
            Step::Start { child, delay_ms, has_timeout } => {
                let request = cx.start(NODE, child).delay(Duration::from_millis(delay_ms));
                let id = if has_timeout { request.timeout(CHILD_TIMEOUT) } else { request }.await?;
                oracle.lock().check_accepted(started_ids.push_mut(id).cast());
            }
            Step::Call(child) => {
                let plan_id = child.id;
                let output = cx.call(NODE, child).await?;
                oracle.lock().check_call_output(plan_id, output);
            }
            Step::CallAll(children) => {
                cx.call_all(NODE, children).await?;
            }
            Step::CallLimited(child) => {
                cx.call(LIMITED, child).await?;
            }
            Step::CallLimitedWithOuterTimeout(child, timeout_ms) => {
                let _ = timeout(Duration::from_millis(timeout_ms), cx.call(LIMITED, child)).await;
            }
            Step::WaitWithTimeout(child) => {
                let id = cx.start(LIMITED, child).await?;
                cx.wait_all_timeout([id], CHILD_TIMEOUT).await?;
            }
            Step::CallAtMostOnce(child) => {
                cx.call(AT_MOST_ONCE, child).await?;
            }
            Step::CallOtherLimited(child) => {
                cx.call(OTHER_LIMITED, child).await?;
            }
            Step::WaitOnParent => {
                cx.wait_all(cx.parent_id()).await?;
            }
            Step::Queue(when, child) => {
                let id = cx.queue(NODE, child).when(when).await?.id();
                oracle.lock().record_queued_child(id, cx.attempt());
            }
            Step::Wait => {
                let outcomes = cx.wait_all(started_ids.clone()).await?;
                for (id, outcome) in started_ids.drain(..).zip(&outcomes) {
                    oracle.lock().check_wait_result(id.cast(), outcome.status());
                }
            }
        }
    }
    oracle.lock().check_permit(cx.id(), cx.attempt());
    if process.simulation.should_inject_fault(LATE_OUTCOME_PER_MILLE) {
        stall_until_next_attempt(process.clone(), cx.id(), cx.attempt());
    }
    Ok(cx.attempt())
}

fn stall_until_next_attempt(process: Arc<Process>, id: RunId, attempt: u32) {
    process.stall(MAX_STALL);
    tokio::spawn(timeout(MAX_STALL, async move {
        while process.simulation.oracle.lock().get_run(id.to_raw()).attempt == attempt {
            sleep(STALL_POLL_INTERVAL).await;
        }
        process.stall(Duration::ZERO);
    }));
}

pub async fn submit_run_tree(simulation: &Simulation) {
    sleep(generate_duration(0..FAULT_PERIOD_MS * 2 / 3)).await;
    let root = generate_plan(2, simulation.allows_cycles);
    let queued_plan = generate_plan(0, false);
    if sample_bernoulli(300) {
        // A caller that times out. The start below finds its run by the idempotency key.
        let call =
            |client: Client| client.call(NODE, root.clone()).key(root.id.to_string()).into_future();
        let _ = timeout(generate_duration(0..40), simulation.try_once(call)).await;
    }
    let id = simulation
        .retry_until_success(|client| {
            client.start(NODE, root.clone()).key(root.id.to_string()).into_future()
        })
        .await;
    if sample_bernoulli(300) {
        let when = *fastrand::choice(When::ALL).unwrap();
        let queue = |client: Client| {
            client.queue(NODE, queued_plan.clone(), id).when(when).key("k").into_future()
        };
        let queued_id = simulation.retry_until_success(queue).await;
        simulation.oracle.lock().check_accepted(queued_id.cast());
    }
    check_and_maybe_cancel(simulation, id.cast(), 250).await;
    let outcome = simulation.retry_until_success(async |client| client.wait(id).await).await;
    simulation.oracle.lock().check_wait_result(id.cast(), outcome.status());
}
