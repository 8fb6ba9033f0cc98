//! Retention bounds the stored data, and deletes nothing that is still needed.

use std::time::Duration;

use runtree::{Code, Json, Outcome, Status::*, When};
use runtree_core::{
    SHARD_COUNT,
    schema::{Index, IndexScan, RecordKind},
};
use runtree_tests::{
    TestEnvironment, on_both_backends,
    scripted_activity::{Step::*, *},
    wait_until,
};

use crate::FIXTURE_BINARY;

/// Returns a step that has no effect, and adds `size_bytes` to the input of its run.
fn build_padding_step(size_bytes: usize) -> Step {
    InFirstAttempt(vec![OuterTimeoutMs(0, vec![wait_for_barrier(&"x".repeat(size_bytes))])])
}

on_both_backends! {
    binary = FIXTURE_BINARY;

    async fn run_tree_is_retained_while_any_of_its_runs_is_unfinished(mut env: TestEnvironment) {
        env.set_variable("RUNTREE_RETENTION", "1s");
        let _worker = env.start_worker(&[]).await;
        let steps = vec![Start(vec![record_event("child")]), wait_for_barrier("go"), Wait];
        let parent = env.client.start(SCRIPTED_ACTIVITY, steps).await.unwrap();
        env.wait_for_event_count("child", 1).await;
        let later_run = env.client.start(ADD_FIVE, 1).key("k").await.unwrap();
        wait_until("the later run is deleted", async || env.client.show(later_run).await.is_err())
            .await;
        assert_eq!(env.client.wait(later_run).await.unwrap_err().code(), Code::UnknownRun);

        assert_eq!(env.client.start(ADD_FIVE, 1).key("k").await.unwrap(), later_run);
        assert_eq!(
            env.client.start(ADD_FIVE, 2).key("k").await.unwrap_err().code(),
            Code::KeyConflict
        );
        assert_eq!(
            env.list_runs().await.len(),
            2,
            "an idempotency key that outlives its run must not create another run"
        );

        let (outcome, ()) =
            tokio::join!(env.client.wait(parent), async { env.release_barrier("go") });
        assert_eq!(outcome.unwrap(), Outcome::Succeeded(vec![Succeeded]));
    }

    async fn max_bytes_deletes_succeeded_trees_before_failed_trees(mut env: TestEnvironment) {
        env.set_variable("RUNTREE_MAX_BYTES", "4MiB");
        let _worker = env.start_worker(&[]).await;
        let steps = vec![build_padding_step(200_000), Fail];
        let failed_root = env.client.start(SCRIPTED_ACTIVITY, steps).await.unwrap();
        let steps = vec![build_padding_step(200_000), Start(vec![Fail]), Wait];
        let root_with_failed_child = env.client.start(SCRIPTED_ACTIVITY, steps).await.unwrap();
        env.client.wait_all([failed_root, root_with_failed_child]).await.unwrap();
        let mut succeeded_ids = Vec::new();
        for _ in 0..40 {
            let steps = vec![build_padding_step(200_000)];
            let id = env.client.start(SCRIPTED_ACTIVITY, steps).await.unwrap();
            succeeded_ids.push(id);
            env.wait_for_run(id).await;
        }
        let store = env.connect_store().await;
        wait_until("the history fits the budget", async || {
            store.count_records(RecordKind::Input).await.unwrap() <= 20
        })
        .await;
        assert!(store.count_records(RecordKind::Input).await.unwrap() >= 18);
        for (id, is_retained) in [
            (failed_root, true),
            (root_with_failed_child, true),
            (succeeded_ids[0], false),
            (succeeded_ids[39], true),
        ] {
            assert_eq!(env.client.show(id).await.is_ok(), is_retained);
        }
    }

    async fn wait_returns_the_outputs_of_runs_that_are_deleted_during_it(mut env: TestEnvironment) {
        env.set_variable("RUNTREE_RETENTION", "2s");
        let large_value = Json::encode(&"x".repeat(5_000)).unwrap();
        let early_run = env.client.start(ECHO, large_value.clone()).await.unwrap();
        let late_run =
            env.client.start(SCRIPTED_ACTIVITY, vec![wait_for_barrier("go")]).await.unwrap();
        let (outcomes, _worker) =
            tokio::join!(env.client.wait_all([early_run, late_run.cast()]), async {
                let worker = env.start_worker(&[]).await;
                wait_until("the early run is deleted", async || {
                    env.client.show(early_run).await.is_err()
                })
                .await;
                env.release_barrier("go");
                worker
            });
        assert_eq!(outcomes.unwrap()[0], Outcome::Succeeded(large_value));
    }

    async fn max_bytes_deletes_excess_failed_trees_but_not_to_offset_an_unfinished_tree(
        mut env: TestEnvironment,
    ) {
        env.set_variable("RUNTREE_MAX_BYTES", "2MiB");
        let _worker = env.start_worker(&[]).await;
        let build_padded_script = |step| vec![build_padding_step(100_000), step];
        let scripts = vec![build_padded_script(Fail); 30];
        let failed_ids = env.client.start_all(SCRIPTED_ACTIVITY, scripts).await.unwrap();
        env.client.wait_all(failed_ids).await.unwrap();
        // The ended children of an unfinished parent exceed the budget by themselves, and cannot be
        // deleted.
        env.write_file("large.json", &format!("{:?}\n", "x".repeat(100_000)).repeat(30));
        env.write_file("runtree.toml", "activity.parent.command = ['sh', '-c', 'runtree start echo --each large.json; sleep 600']");
        let _parent_worker = env.start_worker(&["--only", "parent"]).await;
        env.run_cli(&["start", "parent"]).await.parse_run_id();
        wait_until("the children have ended", async || {
            env.client.inspect().get_activity_stats().await.unwrap()["echo"].succeeded_count == 30
        })
        .await;
        let count_failures =
            async || env.list_runs().await.iter().filter(|run| run.status == Failed).count();
        wait_until("failures fit the budget", async || count_failures().await <= 20).await;
        tokio::time::sleep(Duration::from_secs(5)).await;
        assert!(count_failures().await >= 17);
    }

    async fn retention_empties_every_record_kind_and_index(mut env: TestEnvironment) {
        env.set_variable("RUNTREE_RETENTION", "2s");
        let _workers = env.start_workers(2, &[]).await;
        let wide_script = vec![Start(vec![]); 40];
        let slow_script = [
            queue_conditional_children(),
            vec![Call(vec![wait_for_barrier("go")]), InFirstAttempt(vec![Fail])],
        ]
        .concat();
        let retried_scripts = [
            wide_script,
            slow_script,
            vec![Fail],
            [queue_conditional_children(), vec![Call(vec![Panic])]].concat(),
        ];
        env.client
            .start_all(THREE_ATTEMPTS, retried_scripts.iter().cycle().take(40).cloned())
            .await
            .unwrap();
        let parent_script = vec![Start(vec![]), Queue(When::Always, vec![]), Wait];
        let small_scripts = [vec![], vec![Call(vec![Fail])], parent_script];
        env.client
            .start_all(SCRIPTED_ACTIVITY, small_scripts.into_iter().cycle().take(5_000))
            .await
            .unwrap();
        env.client.start(ECHO, Json::encode(&"x".repeat(5_000)).unwrap()).await.unwrap();
        let delayed_run =
            env.client.start(ADD_FIVE, 1).delay(Duration::from_hours(1)).await.unwrap();
        env.client.cancel(delayed_run).await.unwrap();

        let store = env.connect_store().await;
        wait_until("the slow parents have deferred exchanges", async || {
            store.count_records(RecordKind::DeferredExchange).await.unwrap() >= 10
        })
        .await;
        env.release_barrier("go");
        for kind in [
            RecordKind::Run,
            RecordKind::Input,
            RecordKind::Output,
            RecordKind::Children,
            RecordKind::Log,
            RecordKind::IdempotencyKey,
            RecordKind::DeferredExchange,
        ] {
            wait_until(kind.as_str(), async || store.count_records(kind).await.unwrap() == 0).await;
        }
        for index in [
            Index::Created,
            Index::CreatedByActivity,
            Index::Failed,
            Index::Cancelled,
            Index::Outbox,
            Index::ClaimedAttempts,
            Index::Timers,
            Index::DeferredExchanges,
        ] {
            let scans: Vec<_> =
                (0..SHARD_COUNT).map(|shard| IndexScan::new(shard, index, &[], 1)).collect();
            wait_until(index.as_str(), async || {
                store.scan_indexes(&scans).await.unwrap().concat().is_empty()
            })
            .await;
        }
        assert_eq!(env.count_events("success"), 10);
        assert_eq!(env.count_events("failure"), 10);
        assert_eq!(env.count_events("always"), 20);
        if env.get_database_path().is_none() {
            let deferred_prefix = format!("{}.deferred.", env.client.settings().namespace);
            for subcommand in ["list_queues", "list_exchanges"] {
                assert!(
                    !runtree_tests::run_rabbitmqctl(&[subcommand, "name"])
                        .await
                        .contains(&deferred_prefix)
                );
            }
        }
    }
}

#[cfg(feature = "server-tests")]
mod small_redis {
    use runtree_tests::{Server, get_shared_amqp_url, run_with_timeout};

    use super::*;

    async fn create_environment() -> (Server, TestEnvironment) {
        let redis = Server::start_redis(&["--maxmemory", "32mb"]).await;
        let server_urls = Some([redis.url.clone(), get_shared_amqp_url()]);
        let env = TestEnvironment::with_urls(server_urls, FIXTURE_BINARY).await;
        (redis, env)
    }

    fn build_large_value() -> Json {
        Json::encode(&"x".repeat(200_000)).unwrap()
    }

    #[tokio::test]
    async fn ended_runs_do_not_keep_redis_full() {
        run_with_timeout(async {
            let (_redis, env) = create_environment().await;
            let _worker = env.start_worker(&[]).await;
            // The inputs and outputs of these runs together exceed `maxmemory`.
            for _ in 0..90 {
                wait_until("a run is accepted", async || {
                    match env.client.call(ECHO, build_large_value()).await {
                        Ok(_) => true,
                        Err(error) if error.code() == Code::TableFull => false,
                        Err(error) => panic!("{error}"),
                    }
                })
                .await;
            }
        })
        .await;
    }

    #[tokio::test]
    async fn schedule_starts_no_run_while_redis_is_full() {
        run_with_timeout(async {
            let (redis, env) = create_environment().await;
            while env.client.start(ECHO, build_large_value()).await.is_ok() {}
            let mut connection = redis::Client::open(&*redis.url).unwrap();
            redis::cmd("CONFIG").arg(&["SET", "maxmemory", "24mb"]).exec(&mut connection).unwrap();
            env.write_file(
                "runtree.toml",
                "trigger.tick = { cron = '* * * * * *', activity = 'play', input = [] }",
            );
            let _worker = env.start_worker(&["--only", "play"]).await;
            let count_ticks = async || {
                env.client.inspect().get_activity_stats().await.unwrap()["play"].succeeded_count
            };
            tokio::time::sleep(Duration::from_secs(3)).await;
            assert_eq!(count_ticks().await, 0);
            assert!(env.run_cli(&["doctor"]).await.stdout.contains("new roots are rejected"));
            redis::cmd("CONFIG").arg(&["SET", "maxmemory", "128mb"]).exec(&mut connection).unwrap();
            wait_until("the schedule continues", async || count_ticks().await > 0).await;
        })
        .await;
    }
}
