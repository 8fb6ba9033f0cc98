//! The activities that runtree's benchmark worker runs.

use std::time::{Duration, Instant, SystemTime};

use runtree::{
    Activity, Context, Definition, Instance, KeepActive, Outcome, Result, RunId, Worker,
};

use crate::{
    harness::{self, check_equal, compute_median},
    workload::{CHILD_COUNT, Input},
};

/// The environment variable that has the number of `echo-INDEX` activities to register.
pub const ECHO_COUNT_VARIABLE: &str = "BENCH_ACTIVITIES";
/// If this environment variable is set, the worker also registers the activities that have limits,
/// instances or recorded operations. They are optional so that other cases' workers consume no extra queues.
pub const FEATURES_VARIABLE: &str = "BENCH_FEATURES";

/// Returns the input's number plus five.
pub const ADD: Activity<Input, i64> = Activity::new("add").external();
/// Starts `CHILD_COUNT` children, and returns the sum of their outputs.
pub const FAMILY: Activity<Input, i64> = Activity::new("family");
/// As `ADD`, and also queues an `ADD` child.
pub const FOLLOW: Activity<Input, i64> = Activity::new("follow");
/// Calls the given number of children sequentially, and returns the median time in milliseconds.
pub const MEASURE_CALLS: Activity<i64, f64> = Activity::new("caller");
/// Starts the given number of children, and returns the sum of their outputs.
pub const FAN_OUT: Activity<i64, i64> = Activity::new("wide");
/// Calls itself recursively to the given depth, and returns the depth.
pub const RECURSE: Activity<i64, i64> = Activity::new("deep");
/// Sleeps for the given number of milliseconds.
pub const SLEEP: Activity<u64> = Activity::new("sleep");
/// Queues a child, then sleeps for the given number of milliseconds.
pub const QUEUE_AND_SLEEP: Activity<u64> = Activity::new("slow");
/// Waits for the given run.
pub const WAIT_FOR_RUN: Activity<RunId> = Activity::new("waiter");
/// Sets a parameter and reads it back, the given number of times.
pub const UPDATE_PARAMETER: Activity<i64> = Activity::new("setter");

/// Loads a new `SlowLoadingInstance` for each run.
const NEW_INSTANCE: Activity<i64, i64> = Activity::new("fresh");
/// Reuses one `SlowLoadingInstance` for a sequence of calls.
const REUSED_INSTANCE: Activity<i64, i64> = Activity::new("kept").keep_active(KeepActive::Sequence);
/// Takes a call count and whether to call `REUSED_INSTANCE` in place of `NEW_INSTANCE`. Returns the
/// sum of the outputs.
pub const CALL_SEQUENCE: Activity<(i64, bool), i64> = Activity::new("sequence");
pub const KEY_LIMITED_ADD: Activity<Input, i64> =
    Activity::new("one-each").limit_per(1, "input.pad");
pub const CONCURRENCY_LIMITED_ADD: Activity<Input, i64> = Activity::new("many").limit(100);
pub const RATE_LIMITED_ADD: Activity<Input, i64> =
    Activity::new("paced").rate(5_000, Duration::from_secs(1));

/// Waits for a signal, suspended, and returns the time at which it received it.
pub const AWAIT_SIGNAL: Activity<Input, SystemTime> =
    Activity::new("approval").suspend_after(Duration::from_millis(100));
/// Executes the given number of steps, is suspended in a sleep, and replays them. Returns the median
/// time of a step and the time of the replay, in milliseconds.
pub const MEASURE_STEPS: Activity<i64, (f64, f64)> =
    Activity::new("stepper").suspend_after(Duration::ZERO);
/// Calls the given number of children, and then fails unless its parameter `is_fixed` is set.
pub const FAIL_AFTER_CHILDREN: Activity<i64> = Activity::new("retried");

pub fn register_activities(mut worker: Worker) -> Worker {
    if harness::read_env_variable(FEATURES_VARIABLE).is_ok() {
        worker = register_feature_activities(worker);
    }
    let echo_count = harness::read_env_variable(ECHO_COUNT_VARIABLE)
        .map_or(0, |count| count.parse().unwrap_or(0));
    for index in 0..echo_count {
        let definition = Definition::new(format!("echo-{index}"));
        worker = worker.register(definition, async |_, input| Ok(input));
    }
    worker
        .register(ADD, async |_, input| Ok(input.number + 5))
        .register(FAMILY, async |cx, input| {
            sum_children(&cx, vec![input; CHILD_COUNT as usize]).await
        })
        .register(FOLLOW, async |cx, input| {
            cx.queue(ADD, input.clone()).await?;
            Ok(input.number + 5)
        })
        .register(MEASURE_CALLS, measure_calls)
        .register(FAN_OUT, async |cx, child_count| {
            sum_children(&cx, (0..child_count).map(Input::new).collect()).await
        })
        .register(RECURSE, async |cx, depth| {
            Ok(if depth == 0 { 0 } else { cx.call(RECURSE, depth - 1).await? + 1 })
        })
        .register(SLEEP, sleep_for)
        .register(UPDATE_PARAMETER, update_parameter)
        .register(QUEUE_AND_SLEEP, async |cx, duration_ms| {
            cx.queue(ADD, Input::new(0)).await?;
            sleep_for(cx, duration_ms).await
        })
        .register(WAIT_FOR_RUN, async |cx, run_id| cx.wait(run_id).await.map(drop))
}

fn register_feature_activities(mut worker: Worker) -> Worker {
    for activity in [KEY_LIMITED_ADD, CONCURRENCY_LIMITED_ADD, RATE_LIMITED_ADD] {
        worker = worker.register(activity, async |_, input: Input| Ok(input.number + 5));
    }
    worker
        .register_instance(NEW_INSTANCE, load_instance)
        .register_instance(REUSED_INSTANCE, load_instance)
        .register(CALL_SEQUENCE, call_sequentially)
        .register(AWAIT_SIGNAL, async |cx, _| {
            cx.wait_for_signal::<bool>("decision").await?;
            Ok(SystemTime::now())
        })
        .register(MEASURE_STEPS, measure_steps)
        .register(FAIL_AFTER_CHILDREN, async |cx, child_count| {
            cx.call_all(ADD, (0..child_count).map(Input::new)).await?;
            harness::check_condition(cx.param("is_fixed").await? == Some(true), "it is not fixed")
        })
}

async fn measure_steps(cx: Context, step_count: i64) -> Result<(f64, f64)> {
    let attempt_started_at = Instant::now();
    let mut latencies_ms = Vec::new();
    for number in 0..step_count {
        let started_at = Instant::now();
        let output = cx.step(&format!("add {number}"), async || Ok(Input::new(number + 5))).await?;
        check_equal("the step's output", output.number, number + 5)?;
        latencies_ms.push(started_at.elapsed().as_secs_f64() * 1e3);
    }
    let total_ms = attempt_started_at.elapsed().as_secs_f64() * 1e3;
    if cx.attempt() == 1 {
        cx.set_param("step_ms", compute_median(latencies_ms)).await?;
    }
    cx.sleep(Duration::from_millis(200)).await?;
    check_equal("the attempt", cx.attempt(), 2)?;
    Ok((cx.param("step_ms").await?.ok_or("step_ms is not set")?, total_ms))
}

/// Starts an `ADD` child for each input. A child that does not succeed counts as 0.
async fn sum_children(cx: &Context, inputs: Vec<Input>) -> Result<i64> {
    let child_ids = cx.start_all(ADD, inputs).await?;
    let get_output = |outcome| if let Outcome::Succeeded(output) = outcome { output } else { 0 };
    Ok(cx.wait_all(child_ids).await?.into_iter().map(get_output).sum())
}

async fn measure_calls(cx: Context, call_count: i64) -> Result<f64> {
    let mut latencies_ms = Vec::new();
    for number in 0..call_count {
        let started_at = Instant::now();
        check_equal("the call's output", cx.call(ADD, Input::new(number)).await?, number + 5)?;
        latencies_ms.push(started_at.elapsed().as_secs_f64() * 1e3);
    }
    Ok(compute_median(latencies_ms))
}

async fn update_parameter(cx: Context, update_count: i64) -> Result {
    for value in 0..update_count {
        cx.set_param("n", value).await?;
        check_equal("the parameter", cx.param("n").await?, Some(value))?;
    }
    Ok(())
}

async fn sleep_for(_: Context, duration_ms: u64) -> Result {
    tokio::time::sleep(Duration::from_millis(duration_ms)).await;
    Ok(())
}

/// Takes 50 ms to load, and adds five to its input.
struct SlowLoadingInstance;

impl Instance for SlowLoadingInstance {
    type Input = i64;
    type Output = i64;

    async fn run(&mut self, _: Context, number: i64) -> Result<i64> {
        Ok(number + 5)
    }
}

async fn load_instance(_: Context) -> Result<SlowLoadingInstance> {
    tokio::time::sleep(Duration::from_millis(50)).await;
    Ok(SlowLoadingInstance)
}

async fn call_sequentially(cx: Context, (call_count, reuses_instance): (i64, bool)) -> Result<i64> {
    let mut sum = 0;
    for number in 0..call_count {
        let activity = if reuses_instance { REUSED_INSTANCE } else { NEW_INSTANCE };
        sum += cx.call(activity, number).await?;
    }
    Ok(sum)
}
