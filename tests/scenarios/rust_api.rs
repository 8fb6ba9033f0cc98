//! The Rust API for flows, manual activities, parameters and scopes.

use std::time::Duration;

use futures_util::TryStreamExt;
use runtree::{
    Activity, Applying, Batch, Client, Code, Context, Definition, FailureKind, Flow, Json, Outcome,
    Progress, Result, RunId, Settings, Status, Worker,
};
use runtree_core::schema::{Index, IndexScan, RecordKind};
use runtree_tests::{TestEnvironment, on_both_backends, wait_until};
use serde_json::{Value, json};

use crate::FIXTURE_BINARY;

const HALVE: Activity<u32, u32> = Activity::new("halve").limit(4);
const BEFORE_HOOK: Activity<Value, Value> = Activity::new("hook");
const AFTER_HOOK: Activity<Value, Value> = Activity::new("report");
const HALVE_FLOW: Flow<u32> = Flow::new("halves", HALVE)
    .before(BEFORE_HOOK)
    .after(AFTER_HOOK)
    .options(r#"{"assignment_size": 10}"#);
const CALL_FLOW: Activity<(), Progress> = Activity::new("nested");
const APPROVE: Activity<(), bool> = Activity::new("approve").manual();
const REQUEST_APPROVAL: Activity<(), bool> = Activity::new("ask");
const SHARE_PARAMS: Activity<u32, Value> = Activity::new("share-params");
const WRITE_PARAM: Activity<u32, Option<u32>> = Activity::new("write-param");

fn build_worker(client: &Client) -> Worker {
    let halve = async |_, number: u32| {
        if number % 100 == 1 { Err("injected error".into()) } else { Ok(number / 2) }
    };
    Worker::new(client)
        .register(HALVE, halve)
        .register(BEFORE_HOOK, async |_, _| Ok(json!({"options": {"seen": true}})))
        .register(AFTER_HOOK, async |_, summary| Ok(summary))
        .register(CALL_FLOW, async |cx, ()| cx.call(HALVE_FLOW, Batch::items([2, 4])).await)
        .register(SHARE_PARAMS, call_param_writers)
        .register(WRITE_PARAM, write_param)
}

/// Calls `child_count` children that share its parameters, and one child that does not. Returns the
/// sum of `base` as the former read it, `base` as the latter read it, and its own parameter count.
async fn call_param_writers(cx: Context, child_count: u32) -> Result<Value> {
    cx.set_param("base", 7).await?;
    let shared_bases = cx.call_all(WRITE_PARAM, 0..child_count).share_params().await?;
    let unshared_base = cx.call(WRITE_PARAM, 999).await?;
    // A null value deletes the parameter.
    cx.set_param("0", ()).await?;
    let base_sum: u32 = shared_bases.iter().flatten().sum();
    let param_count = cx.client().get_params(cx.id()).await?.len();
    Ok(json!([base_sum, unshared_base, param_count]))
}

/// Sets a parameter that is named after `number`, and returns the parameter `base`.
async fn write_param(cx: Context, number: u32) -> Result<Option<u32>> {
    cx.set_param(&number.to_string(), number).await?;
    cx.param("base").await
}

async fn wait_for_after_hook_output(env: &TestEnvironment, flow: RunId<Progress>) -> Value {
    env.client.wait_family(flow).await.unwrap();
    env.client.tree(flow).await.unwrap().children[0].run.output.decode().unwrap()
}

on_both_backends! {
    binary = FIXTURE_BINARY;

    async fn flow_completes_on_one_slot_and_its_failed_items_can_be_retried(env: TestEnvironment) {
        let client = &env.client;
        let _worker = build_worker(&env.client).slots(1).spawn().await.unwrap();
        let flow = client.start_flow(HALVE_FLOW, Json::empty(), (0..250).map(Ok)).await.unwrap();
        let options = json!({"assignment_size": 10, "seen": true});
        let expected_summary =
            json!({"run": flow, "options": options, "status": "failed", "done": 247, "failed": 3});
        assert_eq!(wait_for_after_hook_output(&env, flow).await, expected_summary);
        let failed_inputs: Vec<_> = client
            .list_failed_items(flow)
            .map_ok(|run| run.input.to_string())
            .try_collect()
            .await
            .unwrap();
        assert_eq!(failed_inputs, ["1", "101", "201"]);
        let retried_flow = client.retry(flow).await.unwrap();
        let summary = wait_for_after_hook_output(&env, retried_flow).await;
        assert_eq!(summary["done"], json!(247));
        assert_eq!(summary["failed"], json!(3));

        assert_eq!(client.call(CALL_FLOW, ()).await.unwrap().done, 2);
        assert_eq!(client.call(HALVE_FLOW, Batch::single(2)).await.unwrap().total, 1);
        let invalid_items = [Ok(1), Err(Code::InvalidInput.with_message("invalid row"))];
        let error = client.start_flow(HALVE_FLOW, Json::empty(), invalid_items).await.unwrap_err();
        assert_eq!(error.to_string(), "invalid row");
    }

    async fn parameters_are_shared_across_workers_only_with_share_params(env: TestEnvironment) {
        let other_client = Client::connect(env.client.settings().clone()).await.unwrap();
        let _workers = [
            build_worker(&env.client).slots(2).spawn().await.unwrap(),
            build_worker(&other_client).slots(2).spawn().await.unwrap(),
        ];
        let id = env.client.start(SHARE_PARAMS, 50).await.unwrap();
        assert_eq!(env.client.wait(id).await, Ok(Outcome::Succeeded(json!([350, null, 50]))));
        let id_argument = id.to_string();
        env.run_cli(&["params", "set", "base", "-1", "--run", &id_argument]).await.expect_success();
        let stdout =
            env.run_cli(&["params", "get", "base", "--run", &id_argument]).await.expect_success();
        assert_eq!(stdout, "-1");
        env.run_cli(&["params", "get", "base"]).await.expect_failure(2, "only inside an activity");
        let result = env.client.set_param(id, "large", "x".repeat(256 << 10)).await;
        assert_eq!(result.unwrap_err().code(), Code::OverLimit);
        assert!(env.client.start(WRITE_PARAM, 1).share_params().await.is_err());
    }

    async fn retention_deletes_all_flow_limiter_and_parameter_state(env: TestEnvironment) {
        let mut settings: Settings = env.client.settings().clone();
        settings.retention = Duration::from_secs(1);
        let client = Client::connect(settings).await.unwrap();
        let _worker = build_worker(&client).spawn().await.unwrap();
        let flow = client.start_flow(HALVE_FLOW, Json::empty(), (0..30).map(Ok)).await.unwrap();
        client.wait(flow).await.unwrap();
        client.retry(flow).await.unwrap();
        client.call(SHARE_PARAMS, 3).await.unwrap();
        let store = env.connect_store().await;
        assert_eq!(store.count_records(RecordKind::ItemSet).await, Ok(1));
        let indexes = [Index::LimiterWaitQueues, Index::LimiterChecks, Index::Timers];
        let scans: Vec<_> = (0..16)
            .flat_map(|shard| indexes.map(|index| IndexScan::new(shard, index, &[], 1)))
            .collect();
        wait_until("every record and index entry is deleted", async || {
            let mut remaining_count =
                store.scan_indexes(&scans).await.unwrap().concat().len() as u64;
            for kind in [
                RecordKind::Run,
                RecordKind::ItemSet,
                RecordKind::ItemPage,
                RecordKind::Params,
                RecordKind::LimiterState,
            ] {
                remaining_count += store.count_records(kind).await.unwrap();
            }
            remaining_count == 0
        })
        .await;
    }

    async fn wait_for_a_manual_run_survives_a_worker_restart(env: TestEnvironment) {
        let spawn_worker = || {
            Worker::new(&env.client)
                .declare(APPROVE)
                .register(REQUEST_APPROVAL, async |cx, ()| cx.call(APPROVE, ()).await)
                .spawn()
        };
        let worker = spawn_worker().await.unwrap();
        let id = env.client.start(REQUEST_APPROVAL, ()).await.unwrap();
        wait_until("the parent waits for the approval", async || {
            env.get_run(id).await.waiting && env.list_runs().await.len() == 2
        })
        .await;
        worker.stop().await;
        let _worker = spawn_worker().await.unwrap();
        let approval = env.client.tree(id).await.unwrap().children[0].run.id.cast();
        env.client.complete(approval, Ok(true)).await.unwrap();
        assert_eq!(env.client.wait(id).await, Ok(Outcome::Succeeded(true)));
        assert_eq!(
            env.client.complete(approval, Ok(false)).await.unwrap_err().code(),
            Code::WrongStatus
        );

        let timed_approval =
            env.client.queue(APPROVE, (), id).timeout(Duration::from_millis(50)).await.unwrap();
        let run = env.wait_for_run(timed_approval).await;
        assert_eq!(run.status, Status::Failed);
        assert_eq!(run.error.unwrap().kind, FailureKind::Timeout);
    }

    async fn unqualified_name_resolves_from_the_innermost_scope_outward(env: TestEnvironment) {
        const QUOTE: Activity<(), [String; 3]> = Activity::new("quote");
        const TAX: Activity<(), String> = Activity::new("tax");
        let quote = async |cx: Context, ()| {
            let top_level_tax: Activity<(), String> = Activity::new("/tax");
            Ok([
                cx.call(TAX, ()).await?,
                cx.call(top_level_tax, ()).await?,
                cx.call("tax", Json::null()).await?.decode()?,
            ])
        };
        let mut worker = Worker::new(&env.client)
            .register(QUOTE, quote)
            .register(Activity::new("acme/eu/quote"), quote);
        for name in ["tax", "acme/tax", "acme/eu/tax"] {
            worker = worker
                .register(Definition::new(name), async |cx, _| Ok(Json::encode(cx.activity())?));
        }
        let _worker = worker.spawn().await.unwrap();
        for (scope, expected_name) in [
            ("", "tax"),
            ("acme", "acme/tax"),
            ("acme/us/ny", "acme/tax"),
            ("acme/eu", "acme/eu/tax"),
        ] {
            assert_eq!(
                env.client.call(QUOTE, ()).scope(scope).await.unwrap(),
                [expected_name, "tax", expected_name]
            );
        }
        let scoped_output = env.client.call("acme/eu/quote", Json::null()).await.unwrap();
        assert_eq!(scoped_output.as_str(), r#"["acme/eu/tax","tax","acme/eu/tax"]"#);
        let error = env.client.start("tux", Json::null()).scope("acme").await.unwrap_err();
        assert!(error.to_string().contains("in the scope `acme`; the nearest is `tax`"), "{error}");
    }

    async fn removing_a_limit_admits_its_wait_queue(env: TestEnvironment) {
        let _coordinator = runtree::Coordinator::spawn(&env.client).await.unwrap();
        env.client.start_all(HALVE, 0..10).await.unwrap();
        let count_pending_runs = async || {
            env.client.inspect().get_activity_stats().await.unwrap()["halve"].pending_count
        };
        wait_until("four runs are admitted", async || count_pending_runs().await == 4).await;
        let without_limit = runtree::Definitions::default().activity(Definition::new("halve"));
        env.client.apply(&without_limit, Applying::default()).await.unwrap();
        wait_until("all runs are admitted", async || count_pending_runs().await == 10).await;
    }
}
