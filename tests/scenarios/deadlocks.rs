//! Deadlock detection for cycles of waits and concurrency limits.

use std::time::Duration;

use runtree::{Run, RunId, Status::*};
use runtree_tests::{
    TestEnvironment, on_both_backends,
    scripted_activity::{Step::*, *},
    wait_until,
};

use crate::FIXTURE_BINARY;

/// Several times the duration of deadlock detection.
const DETECTION_TIMEOUT: Duration = Duration::from_secs(7);

/// Waits for every run of `cycle`, and asserts that exactly one fails, with a message that names
/// all of them. Returns that run.
async fn assert_one_victim(env: &TestEnvironment, cycle: &[RunId]) -> Run {
    let mut failed_runs = Vec::new();
    for id in cycle {
        let run = env.wait_for_run(*id).await;
        if run.status == Failed {
            failed_runs.push(run);
        }
    }
    assert_eq!(failed_runs.len(), 1, "{failed_runs:?}");
    let message = &failed_runs[0].error.as_ref().unwrap().message;
    assert!(message.starts_with("deadlock: "), "{message}");
    assert!(cycle.iter().all(|id| message.contains(&id.to_string())), "{message}");
    failed_runs.remove(0)
}

on_both_backends! {
    binary = FIXTURE_BINARY;

    async fn child_that_waits_on_its_caller_fails_with_a_deadlock_error(env: TestEnvironment) {
        let _worker = env.start_worker(&[]).await;
        let parent =
            env.client.start(SCRIPTED_ACTIVITY, vec![Call(vec![WaitOnParent])]).await.unwrap();
        let message = env.wait_for_run(parent).await.error.unwrap().message;
        let child = env.client.tree(parent).await.unwrap().children.remove(0).run.id;
        let expected = format!(
            "deadlock: `play` (run {child}) waits on `play` (run {parent}), which waits on `play` (run {child})"
        );
        assert!(message.starts_with(&expected), "{message}");
    }

    async fn one_of_two_roots_that_wait_on_each_other_fails(env: TestEnvironment) {
        let _workers = [
            env.start_worker(&["--only", "play"]).await,
            env.start_worker(&["--only", "special"]).await,
        ];
        let steps = vec![WaitOnIdInFile("second".into())];
        let first_root = env.client.start(SCRIPTED_ACTIVITY, steps).await.unwrap();
        let second_root =
            env.client.start(SECONDARY_ACTIVITY, vec![WaitFor(first_root.cast())]).await.unwrap();
        env.write_file("second", &second_root.to_string());
        assert_one_victim(&env, &[first_root.cast(), second_root.cast()]).await;
    }

    async fn one_of_two_runs_that_need_each_others_permit_fails(env: TestEnvironment) {
        let _workers = env.start_workers(2, &[]).await;
        let build_script = |own_key, other_key| {
            let child = KeyedScript::new(other_key, vec![]);
            KeyedScript::new(
                own_key,
                vec![record_event("holding"), wait_for_barrier("go"), CallKeyed(vec![child])],
            )
        };
        let scripts = [build_script("a", "b"), build_script("b", "a")];
        let ids = env.client.start_all(KEY_LIMITED, scripts).await.unwrap();
        env.wait_for_event_count("holding", 2).await;
        env.release_barrier("go");
        let victim = assert_one_victim(&env, &[ids[0].cast(), ids[1].cast()]).await;
        assert!(victim.error.unwrap().message.contains("needs the limit key held by"));
    }

    async fn doctor_reports_an_unresolved_deadlock(env: TestEnvironment) {
        let worker = env.start_worker(&[]).await;
        env.client.start(SCRIPTED_ACTIVITY, vec![Call(vec![WaitOnParent])]).await.unwrap();
        let store = env.connect_store().await;
        wait_until("both waits are published", async || {
            let records =
                store.read_all_records(runtree_core::schema::RecordKind::Run).await.unwrap();
            let has_waits = |record: &&bytes::Bytes| {
                let run: runtree_core::Run = runtree_core::schema::decode_record(record).unwrap();
                run.get_wait_set().is_some()
            };
            records.iter().filter(has_waits).count() == 2
        })
        .await;
        drop(worker);
        let report = env.run_cli(&["doctor"]).await;
        assert_eq!(report.exit_code, Some(2), "{report:?}");
        assert!(report.stdout.contains("deadlock: `play`"), "{report:?}");
    }

    async fn cycle_that_another_wait_or_permit_holder_can_break_is_not_a_deadlock(
        env: TestEnvironment,
    ) {
        let _worker = env.start_worker(&[]).await;
        let blocker =
            env.client.start(SCRIPTED_ACTIVITY, vec![wait_for_barrier("go")]).await.unwrap();
        // The parent has a second wait that can end its attempt, so the cycle is not a deadlock.
        let concurrent_waits =
            Join(vec![Call(vec![WaitOnParent])], vec![WaitFor(blocker.cast()), Fail]);
        let parent = env.client.start(SCRIPTED_ACTIVITY, vec![concurrent_waits]).await.unwrap();
        // The waiter holds one of two permits, and the other holder is not waiting.
        let steps = vec![record_event("holding"), wait_for_barrier("go")];
        let busy_holder = env.client.start(CONCURRENCY_LIMITED, steps).await.unwrap();
        let steps = vec![record_event("holding"), WaitOnIdInFile("third".into())];
        let waiter = env.client.start(CONCURRENCY_LIMITED, steps).await.unwrap();
        env.wait_for_event_count("holding", 2).await;
        // Its key may assign it to any shard. In each case it can start once the other holder ends.
        let steps = vec![wait_for_barrier("go")];
        let blocked_run = env.client.start(CONCURRENCY_LIMITED, steps).key("third").await.unwrap();
        env.write_file("third", &blocked_run.to_string());
        tokio::time::sleep(DETECTION_TIMEOUT).await;
        assert!(env.list_runs().await.iter().all(|run| !run.status.is_final()));
        env.release_barrier("go");
        assert_eq!(env.wait_for_run(parent).await.error.unwrap().message, "told to fail");
        for id in [busy_holder, waiter, blocked_run] {
            assert_eq!(env.wait_for_run(id).await.status, Succeeded);
        }
    }

    async fn cycle_that_a_timeout_can_break_is_not_a_deadlock(env: TestEnvironment) {
        env.write_file("runtree.toml", "
            activity.parent.command = ['runtree', 'call', 'child']
            activity.child.command = ['sh', '-c', 'runtree wait $RUNTREE_PARENT_ID --timeout 7s; echo $?']
        ");
        let _worker = env.start_worker(&[]).await;
        assert_eq!(env.run_cli(&["call", "parent"]).await.expect_success(), "3");
    }
}
