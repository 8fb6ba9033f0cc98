//! The lifecycle hooks of activity instances, in Rust.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use runtree::{
    Activity, Context, FailureKind, Instance, KeepActive, Outcome, Result, RunningWorker, Worker,
};
use runtree_tests::{TestEnvironment, on_both_backends, wait_until};

use crate::FIXTURE_BINARY;

const SHORT_TIMEOUT: Duration = Duration::from_millis(300);
const PER_RUN: Activity<String, String> = Activity::new("per-run").hook_timeout(SHORT_TIMEOUT);
const PER_WORKER: Activity<String, String> =
    Activity::new("per-worker").keep_active(KeepActive::Worker);
const WITH_IDLE_TIMEOUT: Activity<String, String> =
    Activity::new("with-idle-timeout").keep_active(KeepActive::Worker).idle_timeout(SHORT_TIMEOUT);
const PER_SEQUENCE: Activity<String, String> =
    Activity::new("per-sequence").keep_active(KeepActive::Sequence);
const PARENT: Activity<u32> = Activity::new("parent");

/// Records the calls of lifecycle hooks, and injects a fault into one hook.
#[derive(Clone, Default)]
struct HookRecorder(Arc<Mutex<RecorderState>>);

#[derive(Default)]
struct RecorderState {
    called_hooks: Vec<&'static str>,
    /// The fault to inject into a hook, by hook name.
    faults: HashMap<&'static str, &'static str>,
}

impl HookRecorder {
    async fn record_call(&self, hook: &'static str) -> Result {
        let fault = {
            let mut state = self.0.lock().unwrap();
            state.called_hooks.push(hook);
            state.faults.get(hook).copied()
        };
        apply_fault(fault.unwrap_or_default()).await
    }

    /// Returns the names of the called hooks in order, separated by spaces.
    fn format_calls(&self) -> String {
        self.0.lock().unwrap().called_hooks.join(" ")
    }

    fn reset(&self) {
        *self.0.lock().unwrap() = RecorderState::default();
    }

    fn inject_fault(&self, hook: &'static str, fault: &'static str) {
        self.0.lock().unwrap().faults.insert(hook, fault);
    }
}

/// Fails, panics or hangs if `fault` is `fail`, `panic` or `hang`. Succeeds for any other value.
async fn apply_fault(fault: &str) -> Result {
    match fault {
        "fail" => Err("told to fail".into()),
        "panic" => panic!("told to panic"),
        "hang" => std::future::pending().await,
        _ => Ok(()),
    }
}

struct RecordingInstance(HookRecorder);

impl Instance for RecordingInstance {
    type Input = String;
    type Output = String;

    async fn init(&mut self, _: &Context) -> Result {
        self.0.record_call("init").await
    }

    async fn run(&mut self, cx: Context, input: String) -> Result<String> {
        if let Some(child_input) = input.strip_prefix("recurse ") {
            return cx.call(PER_WORKER, child_input.into()).await;
        }
        apply_fault(&input).await?;
        let trace_id = &cx.traceparent()[3..35];
        Ok(format!("{input} {trace_id}"))
    }

    async fn term(&mut self, _: &Context) -> Result {
        self.0.record_call("term").await
    }

    async fn unload(&mut self) -> Result {
        self.0.record_call("unload").await
    }
}

async fn spawn_worker(env: &TestEnvironment) -> (RunningWorker, HookRecorder) {
    let hooks = HookRecorder::default();
    let mut worker = Worker::new(&env.client).slots(1);
    for activity in [PER_RUN, PER_WORKER, WITH_IDLE_TIMEOUT, PER_SEQUENCE] {
        let hooks = hooks.clone();
        worker = worker.register_instance(activity, move |_| {
            let hooks = hooks.clone();
            async move { hooks.record_call("load").await.map(|()| RecordingInstance(hooks)) }
        });
    }
    let parent = async |cx: Context, call_count| {
        for _ in 0..call_count {
            cx.call(PER_SEQUENCE, "ok".into()).await?;
        }
        Ok(())
    };
    (worker.register(PARENT, parent).spawn().await.unwrap(), hooks)
}

fn get_failure_kind(outcome: Outcome<String>) -> Option<FailureKind> {
    if let Outcome::Failed(failure) = outcome { Some(failure.kind) } else { None }
}

on_both_backends! {
    binary = FIXTURE_BINARY;

    async fn failure_unloads_the_instance_and_runs_share_no_input_or_trace(env: TestEnvironment) {
        let (worker, hooks) = spawn_worker(&env).await;
        for input in ["ok 1", "ok 2", "fail", "ok 3", "panic", "ok 4"] {
            let id = env.client.start(PER_WORKER, input.into()).await.unwrap();
            let run = env.wait_for_run(id).await;
            let expected_output =
                input.starts_with("ok").then(|| format!("{input} {}", run.trace_id));
            assert_eq!(run.output.decode(), Ok(expected_output));
        }
        worker.stop().await;
        assert_eq!(
            hooks.format_calls(),
            "load init term init term init term unload load init term init term unload \
             load init term unload"
        );
    }

    async fn fault_in_any_hook_but_unload_fails_the_run(env: TestEnvironment) {
        let (_worker, hooks) = spawn_worker(&env).await;
        let faults = [
            ("fail", FailureKind::Error),
            ("panic", FailureKind::Panic),
            ("hang", FailureKind::Timeout),
        ];
        for (fault, expected_kind) in faults {
            for hook in ["load", "init", "term", "unload"] {
                hooks.reset();
                hooks.inject_fault(hook, fault);
                let id = env.client.start(PER_RUN, "ok".into()).await.unwrap();
                let failure_kind = get_failure_kind(env.client.wait(id).await.unwrap());
                assert_eq!(
                    failure_kind,
                    (hook != "unload").then_some(expected_kind),
                    "{fault} {hook}"
                );
                let expected_calls = if hook == "load" { "load" } else { "load init term unload" };
                assert_eq!(hooks.format_calls(), expected_calls);
            }
        }
    }

    async fn cancellation_and_timeout_call_term_and_unload(env: TestEnvironment) {
        let (_worker, hooks) = spawn_worker(&env).await;
        let timed_out_id =
            env.client.start(PER_WORKER, "hang".into()).timeout(SHORT_TIMEOUT).await.unwrap();
        assert_eq!(
            get_failure_kind(env.client.wait(timed_out_id).await.unwrap()),
            Some(FailureKind::Timeout)
        );
        assert_eq!(hooks.format_calls(), "load init term unload");
        hooks.reset();
        let id = env.client.start(PER_WORKER, "hang".into()).await.unwrap();
        wait_until("the run has started", async || hooks.format_calls() == "load init").await;
        env.client.cancel(id).await.unwrap();
        assert_eq!(env.client.wait(id).await, Ok(Outcome::Cancelled));
        assert_eq!(hooks.format_calls(), "load init term unload");
    }

    async fn instance_stays_loaded_until_its_sequence_ends_or_its_idle_timeout_expires(
        env: TestEnvironment,
    ) {
        let (_worker, hooks) = spawn_worker(&env).await;
        env.client.call(PARENT, 3).await.unwrap();
        wait_until("the instance is unloaded after the sequence", async || {
            hooks.format_calls() == "load init term init term init term unload"
        })
        .await;
        hooks.reset();
        env.client.call(WITH_IDLE_TIMEOUT, "ok".into()).await.unwrap();
        wait_until("the idle instance is unloaded", async || {
            hooks.format_calls() == "load init term unload"
        })
        .await;
        hooks.reset();
        assert!(
            env.client
                .call(PER_WORKER, "recurse recurse ok".into())
                .await
                .unwrap()
                .starts_with("ok")
        );
        assert_eq!(hooks.format_calls(), "load init load init load init term term term");
    }
}
