//! The sample with short-lived states: flow batches, unfinished finalization, pending replies, a
//! delegated permit and interrupted attempts.

use futures_util::StreamExt;
use lapin::{BasicProperties, Channel, Connection, options::*, types::FieldTable};
use runtree::{FailureKind, Json, RunId, Status::*, When};
use runtree_core::{
    FinalizationPhase, FlowRole, Run,
    schema::{RecordKind, decode_record},
};
use runtree_tests::{
    TestEnvironment, get_shared_amqp_url,
    scripted_activity::{Step::*, *},
    wait_until,
};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{StoredRuns, run_cli};
use crate::SHORT_LEASE;

pub(super) const PREFIX: &str = "in-progress-";
const REPLY_QUEUE: &str = "sample-replies";
/// Its number, 2^100 + 1, has no exact `f64`.
const LARGE_NUMBER_INPUT: &str = r#"{"id":1267650600228229401496703205377}"#;
/// More children than a single commit releases.
const QUEUED_CHILD_COUNT: usize = 520;

const DEFINITIONS: &str = r#"
activity.script.command = ["sh", "script.sh"]
flow.batch.each = "play"
flow.stream = { each = "retried", inbox = "feed" }
inbox.feed = {}
"#;

fn write_project(env: &mut TestEnvironment) {
    env.set_variable("RUNTREE_LEASE", SHORT_LEASE);
    env.write_file("runtree.toml", DEFINITIONS);
    let script = format!(
        "runtree call echo --input '{LARGE_NUMBER_INPUT}'
         echo blocked >>ledger
         until [ -e go ]; do sleep 0.05; done"
    );
    env.write_file("script.sh", &script);
}

pub async fn open_channel() -> (Connection, Channel) {
    let connection = Connection::connect(&get_shared_amqp_url(), Default::default()).await;
    let connection = connection.unwrap();
    let channel = connection.create_channel().await.unwrap();
    (connection, channel)
}

async fn read_records(env: &TestEnvironment) -> Vec<Run> {
    let records = env.connect_store().await.read_all_records(RecordKind::Run).await.unwrap();
    records.iter().map(|record| decode_record(record).unwrap()).collect()
}

async fn wait_for_record(env: &TestEnvironment, description: &str, matches: impl Fn(&Run) -> bool) {
    wait_until(description, async || read_records(env).await.iter().any(&matches)).await;
}

async fn assert_has_every_variant(env: &TestEnvironment) {
    let runs = read_records(env).await;
    let list_flow_roles = || runs.iter().filter_map(|run| run.metadata().flow_role.as_ref());
    assert!(list_flow_roles().any(|role| matches!(role, FlowRole::Batch { .. })));
    assert!(list_flow_roles().any(|role| matches!(role, FlowRole::BatchCleanup { .. })));
    for phase in [FinalizationPhase::AwaitCalls, FinalizationPhase::ReleaseQueued] {
        assert!(runs.iter().filter_map(|run| run.finalization).any(|cursor| cursor.phase == phase));
    }
    let reply_count = runs.iter().filter(|run| run.pending_replies.is_some()).count();
    assert_eq!(reply_count, if env.get_database_path().is_some() { 0 } else { 2 });
}

/// Leaves one pending run and one ended run that have a reply to send.
async fn publish_with_replies(env: &TestEnvironment) {
    let (_connection, channel) = open_channel().await;
    let mut arguments = FieldTable::default();
    arguments.insert("x-max-length".into(), 0.into());
    arguments.insert("x-overflow".into(), lapin::types::LongString::from("reject-publish").into());
    let options = QueueDeclareOptions { exclusive: true, ..Default::default() };
    channel.queue_declare(REPLY_QUEUE.into(), options, arguments).await.unwrap();
    let exchange = format!("{}.submit", env.client.settings().namespace);
    for activity in ["add-five", "echo"] {
        let properties = BasicProperties::default()
            .with_reply_to(REPLY_QUEUE.into())
            .with_correlation_id(activity.into());
        let exchange = exchange.as_str().into();
        let options = BasicPublishOptions::default();
        channel.basic_publish(exchange, activity.into(), options, b"1", properties).await.unwrap();
    }
    let was_nacked =
        |run: &Run| run.pending_replies.as_ref().is_some_and(|replies| replies.nack_count > 0);
    wait_for_record(env, "a reply is nacked", was_nacked).await;
}

pub(super) async fn populate_sample(env: &mut TestEnvironment) {
    write_project(env);
    env.set_variable("RUNTREE_GRACE", "1s");
    let env = &*env;
    let client = &env.client;
    let start_worker = async |names| env.start_worker(&["--no-coordinator", "--only", names]).await;
    let build_blocked_script = || vec![record_event("blocked"), wait_for_barrier("go")];
    let coordinator = env.spawn_cli(&["coordinator", "--listen", "127.0.0.1:0"]);
    drop(start_worker("add-five").await);

    let mut worker = start_worker("fragile").await;
    client.start(NO_RECOVERY, build_blocked_script()).key("handed-back").await.unwrap();
    env.wait_for_event_count("blocked", 1).await;
    worker.send_signal(Signal::TERM);
    worker.wait_for_exit().await;

    let worker = start_worker("retried,brittle").await;
    client.start(ONE_RECOVERY, build_blocked_script()).key("lost").await.unwrap();
    run_cli(env, "flow run stream --key stream").await;
    client.push("feed", build_blocked_script()).await.unwrap();
    env.wait_for_event_count("blocked", 3).await;
    drop(worker);
    let is_reclaimed = async || read_records(env).await.iter().all(|run| run.status != Running);
    wait_until("the lost attempts are reclaimed", is_reclaimed).await;
    let batch = read_records(env)
        .await
        .into_iter()
        .find(|run| run.get_streaming_flow_id().is_some())
        .unwrap();
    client.cancel(batch.id.to_string().parse::<RunId>().unwrap()).await.unwrap();

    let worker = start_worker("play,one-each,script,echo").await;
    let _parent_worker = start_worker("special").await;
    let delegate = KeyedScript::new(
        "k",
        [build_blocked_script(), vec![record_event("borrower ended")]].concat(),
    );
    let delegator =
        KeyedScript::new("k", vec![record_event("lender started"), CallKeyed(vec![delegate])]);
    client.start(KEY_LIMITED, delegator).key("lender").await.unwrap();
    let items = json!({"items": [build_blocked_script()]}).to_string();
    run_cli(env, &format!("start batch --key batch --input {items}")).await;
    run_cli(env, "start script --key script").await;
    client.call(ECHO, LARGE_NUMBER_INPUT.parse().unwrap()).key("large-number").await.unwrap();
    let steps = vec![Call(build_blocked_script())];
    let caller = client.start(SECONDARY_ACTIVITY, steps).key("caller").await.unwrap();
    env.wait_for_event_count("blocked", 7).await;
    if env.get_database_path().is_none() {
        publish_with_replies(env).await;
    }

    drop((coordinator, worker));
    client.cancel(caller).await.unwrap();
    env.wait_for_run(caller).await;
    let children = vec![Queue(When::Failure, vec![]); QUEUED_CHILD_COUNT];
    client.call(SECONDARY_ACTIVITY, children).key("releasing").await.unwrap();
    assert_has_every_variant(env).await;
}

pub(super) async fn verify_sample(mut env: TestEnvironment, stored: StoredRuns) {
    assert_has_every_variant(&env).await;
    write_project(&mut env);
    let mut replies = None;
    if env.get_database_path().is_none() {
        let (connection, channel) = open_channel().await;
        let options = QueueDeclareOptions { exclusive: true, ..Default::default() };
        channel.queue_declare(REPLY_QUEUE.into(), options, FieldTable::default()).await.unwrap();
        let (options, arguments) = Default::default();
        let consumer = channel.basic_consume(REPLY_QUEUE.into(), "".into(), options, arguments);
        replies = Some((consumer.await.unwrap(), connection));
    }
    let _worker = env.start_worker(&[]).await;
    // Four runs reach the barrier: the lost run, the batch item, the script and the delegate.
    env.wait_for_event_count("blocked", 4).await;
    env.release_barrier("go");

    for key in ["lost", "lender", "batch", "script"] {
        assert_eq!(env.wait_for_run(stored.get_id_by_key(key)).await.status, Succeeded, "{key}");
    }
    let interrupted_run = env.get_run(stored.get_id_by_key("handed-back")).await;
    assert_eq!(interrupted_run.error.unwrap().kind, FailureKind::WorkerLost);
    assert_eq!(env.count_events("blocked"), 4);
    assert_eq!(env.read_events()[4..], ["borrower ended", "lender started"]);
    assert_eq!(env.wait_for_child_statuses(stored.get_id_by_key("script")).await, [Succeeded]);
    assert_eq!(env.wait_for_child_statuses(stored.get_id_by_key("caller")).await, [Cancelled]);
    let child_statuses = env.wait_for_child_statuses(stored.get_id_by_key("releasing")).await;
    assert_eq!(child_statuses, [Skipped; QUEUED_CHILD_COUNT]);
    let input: Json = LARGE_NUMBER_INPUT.parse().unwrap();
    let repeated_id = env.client.start(ECHO, input).key("large-number").await.unwrap();
    assert_eq!(repeated_id, stored.get_id_by_key("large-number"));
    let is_dead_lettered =
        async || env.client.inspect().list_inboxes().await.unwrap()[0].dead_lettered_count == 1;
    wait_until("the cancelled batch's item is dead-lettered", is_dead_lettered).await;

    if let Some((consumer, _connection)) = replies {
        let get_output = |delivery: lapin::Result<lapin::message::Delivery>| {
            serde_json::from_slice::<Value>(&delivery.unwrap().data).unwrap()["output"].as_i64()
        };
        let mut outputs: Vec<_> = consumer.take(2).map(get_output).collect().await;
        outputs.sort();
        assert_eq!(outputs, [Some(1), Some(6)]);
    }
}
