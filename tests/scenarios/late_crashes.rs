//! Worker crashes late in a wait. The tests backdate the runs' records, so that the waits appear to
//! have lasted ten minutes. The simulation has the whole sequence of crashes, in virtual time.

use runtree::{FailureKind, RunId, Status};
use runtree_core::{
    Millis, Run,
    schema::{Commit, RecordKind, RecoveryState, WaitLosses, decode_record, encode_record},
};
use runtree_tests::{
    TestEnvironment, on_both_backends,
    scripted_activity::{Step::*, *},
    wait_until,
};

use crate::{FIXTURE_BINARY, SHORT_LEASE};

const AGE_MS: Millis = 10 * 60 * 1_000;

/// Gives a waiting run an attempt of [`AGE_MS`], and `loss_count` earlier losses at that age.
async fn backdate_attempt<O>(env: &TestEnvironment, id: RunId<O>, loss_count: u32) {
    wait_until("the run is waiting", async || env.get_run(id).await.waiting).await;
    let store = env.connect_store().await;
    let key = RecordKind::Run.to_key(id.to_raw());
    let record = store.read_records(&[key]).await.unwrap().remove(0).unwrap();
    let mut run: Run = decode_record(&record).unwrap();
    let late_wait_losses = WaitLosses {
        total_count: loss_count,
        same_age_count: loss_count,
        last_age_ms: AGE_MS,
        suspend_until: 0,
    };
    let claimed_at = run.started_at.unwrap() - AGE_MS;
    run.metadata.get_or_insert_default().recovery =
        Some(RecoveryState { claimed_at, late_wait_losses, ..RecoveryState::default() });
    let puts = vec![(key, encode_record(1, &run))];
    store.commit(&Commit { shard: key.id.shard(), puts, ..Commit::default() }).await.unwrap();
}

on_both_backends! {
    binary = FIXTURE_BINARY;

    async fn tenth_late_crash_fails_its_culprit_and_no_waiting_neighbour(mut env: TestEnvironment) {
        env.set_variable("RUNTREE_LEASE", SHORT_LEASE);
        let mut worker = env.start_worker(&["--only", "play"]).await;
        let awaited_id = env.client.start(SECONDARY_ACTIVITY, vec![]).await.unwrap();
        let wait = vec![WaitFor(awaited_id.cast())];
        let crash_beside_wait = Join(wait.clone(), vec![wait_for_barrier("crash"), KillProcess]);
        let culprit_id = env.client.start(SCRIPTED_ACTIVITY, vec![crash_beside_wait]).await.unwrap();
        let neighbour_ids = env.client.start_all(SCRIPTED_ACTIVITY, vec![wait; 12]).await.unwrap();
        backdate_attempt(&env, culprit_id, 9).await;
        for id in &neighbour_ids {
            backdate_attempt(&env, *id, 1).await;
        }
        env.release_barrier("crash");
        wait_until("the worker has crashed", async || worker.has_exited()).await;

        let _worker = env.start_worker(&["--only", "play"]).await;
        let culprit = env.wait_for_run(culprit_id).await;
        assert_eq!((culprit.error.unwrap().kind, culprit.attempt), (FailureKind::WorkerLost, 1));
        wait_until("a neighbour's restart is staggered", async || {
            env.list_runs().await.iter().any(|run| run.suspended)
        })
        .await;
        env.client.cancel(awaited_id).await.unwrap();
        for id in neighbour_ids {
            assert_eq!(env.wait_for_run(id).await.status, Status::Succeeded);
        }
    }
}
