//! The sample with runs of every status, a deferred exchange, inboxes and triggers.

use runtree::{Json, Status::*};
use runtree_core::schema::RecordKind;
use runtree_tests::{
    TestEnvironment,
    scripted_activity::{Step::*, *},
    wait_until,
};
use serde_json::json;

use super::{StoredRuns, run_cli};
use crate::SHORT_LEASE;

const DEFINITIONS: &str = r#"
activity.approve.manual = true
flow.batch = { each = "add-five", after = "echo", options = { assignment_size = 2 } }
inbox.review = {}
inbox.in.rule = [{ when = "item > 100", move_to = "review" }]
trigger.in = { inbox = "in", activity = "add-five", timezone = "Asia/Kolkata" }
trigger.yearly = { cron = "0 0 1 1 *", activity = "echo", weekend = ["sun"] }
"#;

/// Leaves runs of every status, and a dead worker.
pub(super) async fn populate_sample(env: &mut TestEnvironment) {
    env.set_variable("RUNTREE_LEASE", SHORT_LEASE);
    env.write_file("runtree.toml", DEFINITIONS);
    env.write_file("items.jsonl", "1\n2\n300\n");
    env.start_worker(&[]).await.send_signal(rustix::process::Signal::KILL);
    let client = &env.client;
    let worker = env.start_worker(&["--only", "play,echo,one-each"]).await;
    client.call(ECHO, Json::encode(&"é".repeat(600)).unwrap()).key("large").await.unwrap();
    let failing_script = [
        queue_conditional_children(),
        vec![Start(vec![]); 33],
        vec![Log("a line".into()), Wait, Fail],
    ]
    .concat();
    let failed_id = client.start(SCRIPTED_ACTIVITY, failing_script).key("failed").await.unwrap();
    client.wait_family(failed_id).await.unwrap();
    client.set_param(failed_id, "receipt", &17).await.unwrap();
    let slow_script = [
        queue_conditional_children(),
        vec![Call(vec![record_event("busy"), wait_for_barrier("go")])],
    ]
    .concat();
    client.start(SCRIPTED_ACTIVITY, slow_script).key("parked").await.unwrap();
    let limited_script = KeyedScript::new("k", vec![record_event("busy"), wait_for_barrier("go")]);
    client.start_all(KEY_LIMITED, vec![limited_script; 2]).await.unwrap();
    for arguments in [
        "apply",
        "trigger pause in",
        "trigger pause yearly",
        "inbox push in --each items.jsonl",
        "start approve --key manual",
        "flow run batch --items items.jsonl --key flow",
    ] {
        run_cli(env, arguments).await;
    }
    env.wait_for_event_count("busy", 2).await;
    let store = env.connect_store().await;
    wait_until("the deferred exchange is recorded", async || {
        store.count_records(RecordKind::DeferredExchange).await.unwrap() == 1
    })
    .await;
    drop(worker);

    run_cli(env, "start add-five --input 1 --key message").await;
    run_cli(env, "start add-five --input 2 --delay 1s").await;
    let delayed_id = run_cli(env, "start add-five --input 3 --delay 1h").await;
    run_cli(env, &format!("cancel {delayed_id}")).await;
}

pub(super) async fn verify_sample(env: TestEnvironment, stored: StoredRuns) {
    let get_id = |key: &str| stored.get_id_by_key(key);
    assert_eq!(env.client.logs(get_id("failed")).await.unwrap()[0].text, "a line");
    assert_eq!(
        run_cli(&env, &format!("params get receipt --run {}", get_id("failed"))).await,
        "17"
    );
    assert_eq!(env.client.start(ADD_FIVE, 1).key("message").await.unwrap(), get_id("message"));

    // With no coordinator, only the stored broker message can deliver this run.
    let _add_five_worker = env.start_worker(&["--no-coordinator", "--only", "add-five"]).await;
    assert_eq!(env.wait_for_run(get_id("message")).await.output.as_str(), "6");
    env.release_barrier("go");
    let _worker = env.start_worker(&[]).await;
    run_cli(&env, &format!("complete {} --output true", get_id("manual"))).await;
    run_cli(&env, "trigger resume in").await;
    for run in stored.0.iter().filter(|run| run["ended_at"].is_null()) {
        let expected_status = if run["when"] == "failure" { Skipped } else { Succeeded };
        assert_eq!(
            env.wait_for_run(StoredRuns::get_id(run)).await.status,
            expected_status,
            "{run}"
        );
    }
    assert_eq!(
        json!(env.get_run(get_id("flow")).await.progress),
        json!({"done": 3, "total": 3, "failed": 0})
    );
    assert_eq!(env.count_events("success"), 1);
    assert_eq!(env.count_events("always"), 1);
    let count_triggered_runs = async || {
        env.list_runs()
            .await
            .iter()
            .filter(|run| run.trigger.is_some() && run.status == Succeeded)
            .count()
    };
    wait_until("the pending inbox items have run", async || count_triggered_runs().await == 2)
        .await;
    assert!(run_cli(&env, "inbox list review").await.contains("300"));
}
