//! A run that crashes its worker six minutes into a wait, among healthy waiting runs.

use std::{sync::Arc, time::Duration};

use runtree::{
    Activity, Client, Context, FailureKind, Outcome, Result, Settings, Worker,
    testing::{RuntimeOptions, RuntimeSpawner, connect_with},
};
use tokio::time::{sleep, timeout};

use crate::{
    Simulation,
    process::{Connection, Process},
};

/// Its input says whether it crashes its worker.
const APPROVAL: Activity<bool> = Activity::new("approval");
const CRASH_AGE: Duration = Duration::from_mins(6);

async fn wait_for_approval(cx: Context, is_culprit: bool, process: Arc<Process>) -> Result {
    let crash = async {
        sleep(CRASH_AGE).await;
        process.kill();
        std::future::pending().await
    };
    tokio::select! {
        biased;
        result = cx.wait_for_signal("decision").into_future() => result,
        never = crash, if is_culprit => never,
    }
}

async fn connect(process: &Arc<Process>) -> Client {
    let mut settings = Settings::default();
    // Long intervals keep hours of virtual time quick.
    settings.lease = Duration::from_secs(30);
    let runtime = RuntimeOptions {
        spawner: Arc::new(RuntimeSpawner),
        id_seed: Some(fastrand::u128(..)),
        min_poll_interval: Duration::from_secs(10),
        max_deadlock_check_backoff: Duration::MAX,
        ..RuntimeOptions::default()
    };
    let connection = Arc::new(Connection { process: process.clone() });
    connect_with(connection.clone(), connection, settings, runtime).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn late_crashes_in_a_wait_are_bounded_and_fail_only_their_culprit() {
    fastrand::seed(1);
    let simulation = Simulation::without_faults();
    let client = connect(&Process::start(&simulation)).await;
    let culprit_id = client.start(APPROVAL, true).await.unwrap();
    let neighbour_ids = client.start_all(APPROVAL, [false; 20]).await.unwrap();
    let mut crash_count = 0;
    let _worker = loop {
        assert!(crash_count <= 10, "the culprit has crashed {crash_count} workers");
        let process = Process::start(&simulation);
        let worker = Worker::new(&connect(&process).await).register_with(
            APPROVAL,
            process.clone(),
            wait_for_approval,
        );
        let worker = worker.spawn().await.unwrap();
        match process
            .killed
            .run_until_cancelled(timeout(5 * CRASH_AGE, client.wait(culprit_id)))
            .await
        {
            None => crash_count += 1,
            Some(outcome) => {
                let outcome = outcome.expect("the culprit neither crashed nor failed");
                assert!(
                    matches!(outcome, Ok(Outcome::Failed(failure)) if failure.kind == FailureKind::WorkerLost)
                );
                break worker;
            }
        }
    };
    assert_eq!(crash_count, 10);
    for id in neighbour_ids {
        assert!(!client.show(id).await.unwrap().status.is_final());
    }
}
