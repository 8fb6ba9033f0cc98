//! Tests of recorded operations, suspension, retry and replay mismatches, using the test kit.

mod mismatches;
mod retries;
mod signals;
mod steps;
mod suspension;

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use runtree::{Activity, Context, Result, Run, RunId, Settings, Worker, testing::TestKit};

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_hours(1);
const PARENT: Activity<(), String> = Activity::new("parent");
/// Records its input as an event, and returns it. It fails while that event is set to fail.
const EFFECT: Activity<String, String> = Activity::new("effect");
/// Sleeps for its input in hours and returns it, or fails afterwards if it is negative.
const SLEEP: Activity<i32, i32> = Activity::new("sleep");

/// The side effects of a test's activities.
#[derive(Clone, Default)]
struct Effects {
    events: Arc<Mutex<Vec<String>>>,
    failing_events: Arc<Mutex<Vec<String>>>,
}

impl Effects {
    /// Records `event`, and fails if it is set to fail.
    fn perform(&self, event: &str) -> Result<String> {
        self.events.lock().push(event.into());
        if self.is_failing(event) {
            Err(format!("{event} failed").into())
        } else {
            Ok(event.into())
        }
    }

    fn is_failing(&self, event: &str) -> bool {
        self.failing_events.lock().iter().any(|failing| failing == event)
    }

    fn set_failing(&self, events: &[&str]) {
        *self.failing_events.lock() = events.iter().map(ToString::to_string).collect();
    }

    fn take_events(&self) -> Vec<String> {
        std::mem::take(&mut self.events.lock())
    }
}

async fn sleep_for_hours(_: Context, hours: i32) -> Result<i32> {
    tokio::time::sleep(HOUR * hours.unsigned_abs()).await;
    if hours < 0 { Err("negative hours".into()) } else { Ok(hours) }
}

/// Starts a test kit with `EFFECT`, `SLEEP` and the activities that `register` adds.
async fn start_kit_with(
    settings: Settings,
    register: impl FnOnce(Worker, Effects) -> Worker,
) -> (TestKit, Effects) {
    let effects = Effects::default();
    let register = |worker: Worker| {
        let worker = worker.register(SLEEP, sleep_for_hours).register_with(
            EFFECT,
            effects.clone(),
            async |_, event, effects| effects.perform(&event),
        );
        register(worker, effects.clone())
    };
    (TestKit::start_with(settings, register).await.unwrap(), effects)
}

/// Starts a test kit with `parent` as the handler of `activity`.
async fn start_kit<R: Future<Output = Result<String>> + Send + 'static>(
    activity: Activity<(), String>,
    parent: impl Fn(Context, Effects) -> R + Send + Sync + 'static,
) -> (TestKit, Effects) {
    start_kit_with(Settings::default(), |worker, effects| {
        worker.register_with(activity, effects, move |cx, (), effects| parent(cx, effects))
    })
    .await
}

/// Waits for the run `id`, and panics if that takes more than 30 virtual days.
async fn wait_for_run<O>(kit: &TestKit, id: RunId<O>) -> Run {
    let wait = tokio::time::timeout(30 * 24 * HOUR, kit.wait_for_run(id));
    wait.await.expect("the run did not end").unwrap()
}

async fn wait_for_output<O>(kit: &TestKit, id: RunId<O>) -> String {
    let run = wait_for_run(kit, id).await;
    run.output
        .decode()
        .unwrap_or_else(|_| panic!("the run ended as {}: {:?}", run.status, run.error))
}

async fn wait_for_error<O>(kit: &TestKit, id: RunId<O>) -> String {
    wait_for_run(kit, id).await.error.expect("the run did not fail").message
}

#[track_caller]
fn assert_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "expected {expected:?} in {text:?}");
}
