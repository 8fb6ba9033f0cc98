//! Tests of inboxes, triggers, schedules and real-time flows, in virtual time.

use std::time::Duration;

use futures_util::TryStreamExt;
use jiff::{Timestamp, civil::date};
use runtree::{
    Activity, Applying, Batch, Code, Day, Definitions, Filter, Flow, Inbox, InboxItem,
    ItemSelection, Json, MisfirePolicy, Run, Settings, Status, Trigger, testing::TestKit,
};
use serde_json::{Value, json};

/// Sleeps for the input's `sleep_seconds`, and fails if the input has the field `fail`.
const POST: Activity<Value, Option<Timestamp>> = Activity::new("post").external();
const STRICT: Activity<Value> = Activity::new("strict").external().required(&["who"]);
const HOOK: Activity<Value> = Activity::new("hook");
const STREAMING_FLOW: Flow<Value> = Flow::new("streaming", POST)
    .inbox("feed")
    .before(HOOK)
    .after(HOOK)
    .options(r#"{"parallel":2}"#);
const BATCH_FLOW: Flow<Value> = Flow::new("batch", POST).external();

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_hours(1);

fn parse_timestamp(text: &str) -> Timestamp {
    text.parse().unwrap()
}

fn build_settings(retention: Duration) -> Settings {
    let mut settings = Settings::default();
    settings.retention = retention;
    settings
}

async fn start_kit(now: &str, settings: Settings, definitions: Definitions) -> TestKit {
    let kit = TestKit::start_at(parse_timestamp(now), settings, |worker| {
        let post = async |cx: runtree::Context, item: Value| {
            tokio::time::sleep(SECOND * item["sleep_seconds"].as_u64().unwrap_or(0) as u32).await;
            if item["fail"].is_null() {
                Ok(cx.scheduled_at())
            } else {
                Err("injected failure".into())
            }
        };
        (worker.register(POST, post).stub(STRICT, |_| Ok(())).stub(HOOK, |_| Ok(())))
            .declare(BATCH_FLOW)
            .inbox(Inbox::new("in"))
    });
    let kit = kit.await.unwrap();
    kit.apply(&definitions, Applying::default()).await.unwrap();
    kit
}

async fn start_kit_with_trigger(trigger: Trigger, now: &str) -> TestKit {
    start_kit(now, Settings::default(), Definitions::default().trigger(trigger)).await
}

fn build_inbox_trigger() -> Trigger {
    Trigger::new("t", "post").inbox("in")
}

fn build_cron_trigger(expression: &str, input: Value) -> Trigger {
    Trigger::new("t", "post").cron(expression, Json::encode(&input).unwrap())
}

/// Lists all runs, oldest first.
async fn list_runs(kit: &TestKit) -> Vec<Run> {
    let mut runs: Vec<_> = kit.list(Filter::default()).try_collect().await.unwrap();
    runs.reverse();
    runs
}

async fn list_items(kit: &TestKit, inbox: &str, selection: ItemSelection) -> Vec<InboxItem> {
    kit.list_items(inbox, selection).try_collect().await.unwrap()
}

/// Lists the runs' creation times, truncated to seconds. Also asserts that each activity saw its
/// run's `scheduled_at`.
async fn list_creation_times(kit: &TestKit) -> Vec<Timestamp> {
    let get_creation_second = |run: Run| {
        assert_eq!(run.output.decode::<Option<Timestamp>>().unwrap(), run.scheduled_at);
        Timestamp::from_second(run.created_at.as_second()).unwrap()
    };
    list_runs(kit).await.into_iter().map(get_creation_second).collect()
}

#[tokio::test]
async fn items_stay_pending_on_non_working_days_and_then_fire_in_order() {
    // In Santiago, Sunday 3 September 2023 had no midnight.
    let trigger =
        build_inbox_trigger().calendar("America/Santiago", &[Day::Sat], &[date(2023, 9, 1)]);
    let kit = start_kit_with_trigger(trigger, "2023-08-31T23:59:58-04:00").await;
    kit.push("in", 0).await.unwrap();
    kit.advance(SECOND * 2).await;
    for index in 1..=40 {
        kit.push("in", index).await.unwrap();
        kit.advance(HOUR).await;
    }
    assert_eq!(list_items(&kit, "in", ItemSelection::Pending).await.len(), 40);
    kit.advance(HOUR * 24).await;
    assert_eq!(kit.inputs(POST), Vec::from_iter((0..=40).map(Value::from)));
    let creation_times = list_creation_times(&kit).await;
    assert_eq!(creation_times[0], parse_timestamp("2023-08-31T23:59:58-04:00"));
    assert_eq!(creation_times[1..], [parse_timestamp("2023-09-03T01:00-03:00"); 40]);
}

#[tokio::test]
async fn daily_schedule_runs_once_a_day_across_both_dst_transitions() {
    let trigger = build_cron_trigger("30 2 * * *", json!({})).calendar(
        "Europe/Berlin",
        &[],
        &[date(2027, 6, 1)],
    );
    let settings = build_settings(HOUR * 24 * 400);
    let kit =
        start_kit("2027-03-27T12:00Z", settings, Definitions::default().trigger(trigger)).await;
    kit.advance(HOUR * 24 * 219).await;
    let creation_times = list_creation_times(&kit).await;
    assert_eq!(creation_times.len(), 218);
    assert_eq!(
        creation_times[..2],
        ["2027-03-28T03:00+02:00", "2027-03-29T02:30+02:00"].map(parse_timestamp)
    );
    assert_eq!(
        creation_times[216..],
        ["2027-10-31T02:30+02:00", "2027-11-01T02:30+01:00"].map(parse_timestamp)
    );
    assert!(!creation_times.contains(&parse_timestamp("2027-06-01T02:30+02:00")));
    assert!(
        list_runs(&kit).await.into_iter().map(|run| run.scheduled_at.unwrap()).eq(creation_times)
    );
}

/// Lists the minutes for which a schedule fires when each run outlasts two of its intervals.
async fn list_fired_minutes(missed: MisfirePolicy) -> Vec<i64> {
    let mut trigger = build_cron_trigger("* * * * *", json!({"sleep_seconds": 150}));
    trigger.max_running = Some(1);
    trigger.missed = missed;
    let kit = start_kit_with_trigger(trigger, "2027-01-04T00:00:30Z").await;
    kit.advance(SECOND * 350).await;
    list_runs(&kit)
        .await
        .iter()
        .map(|run| run.scheduled_at.unwrap().as_second() / 60 % 60)
        .collect()
}

#[tokio::test]
async fn schedule_at_max_running_runs_only_the_latest_missed_time() {
    assert_eq!(list_fired_minutes(MisfirePolicy::Latest).await, [1, 3, 6]);
}

#[tokio::test]
async fn schedule_with_missed_all_runs_every_missed_time() {
    assert_eq!(list_fired_minutes(MisfirePolicy::All).await, [1, 2, 3]);
}

#[tokio::test]
async fn pause_skips_scheduled_times_and_persists_across_apply() {
    let kit =
        start_kit_with_trigger(build_cron_trigger("0 * * * *", json!({})), "2027-01-04T00:30Z")
            .await;
    kit.pause_trigger("t").await.unwrap();
    let changed_definitions =
        Definitions::default().trigger(build_cron_trigger("0 * * * *", json!({"n": 1})));
    kit.apply(&changed_definitions, Applying::default()).await.unwrap();
    kit.advance(HOUR * 2).await;
    kit.resume_trigger("t").await.unwrap();
    kit.advance(HOUR).await;
    assert_eq!(list_creation_times(&kit).await, [parse_timestamp("2027-01-04T03:00Z")]);
    kit.remove_trigger("t").await.unwrap();
    kit.advance(HOUR * 2).await;
    assert_eq!(kit.inputs(POST), [json!({"n": 1})]);
}

#[tokio::test]
async fn max_running_keeps_items_pending_until_a_run_ends() {
    let mut trigger = build_inbox_trigger();
    trigger.max_running = Some(2);
    let kit = start_kit_with_trigger(trigger, "2027-01-04T00:00Z").await;
    kit.push_all("in", [10, 30, 30, 30].map(|seconds| json!({"sleep_seconds": seconds})))
        .await
        .unwrap();
    kit.advance(HOUR).await;
    let seconds: Vec<_> =
        list_creation_times(&kit).await.iter().map(|time| time.as_second() % 60).collect();
    assert_eq!(seconds, [0, 0, 10, 30]);
}

#[tokio::test]
async fn push_key_deduplicates_before_and_after_the_run_and_a_full_inbox_rejects_pushes() {
    let mut small_inbox = Inbox::new("in");
    small_inbox.max_items = 3;
    let settings = build_settings(HOUR);
    let kit = start_kit(
        "2027-01-04T00:00Z",
        settings,
        Definitions::default().inbox(small_inbox).trigger(build_inbox_trigger()),
    )
    .await;
    kit.pause_trigger("t").await.unwrap();
    let first = kit.push("in", 1).key("k").await.unwrap();
    assert_eq!(kit.push_all("in", [2, 3, 4]).await.unwrap_err().code(), Code::InboxFull);
    let pushed_pair = kit.push_all("in", [5, 6]).key("two").await.unwrap();
    assert_eq!(kit.push_all("in", [5, 6]).key("two").await.unwrap()[1].id, pushed_pair[1].id);
    kit.remove_items("in", ItemSelection::Ids(pushed_pair.iter().map(|item| item.id).collect()))
        .await
        .unwrap();
    for hours in [0, 0, 23] {
        kit.advance(SECOND + HOUR * hours).await;
        let duplicate = kit.push("in", 1).key("k").await.unwrap();
        assert_eq!((duplicate.id, duplicate.inbox), (first.id, None));
        assert_eq!(kit.push("in", 2).key("k").await.unwrap_err().code(), Code::KeyConflict);
        kit.resume_trigger("t").await.unwrap();
    }
    assert!(list_runs(&kit).await.is_empty());
    kit.advance(HOUR * 2).await;
    kit.push("in", 2).key("k").await.unwrap();
    kit.advance(SECOND).await;
    assert_eq!(kit.inputs(POST), [1, 2]);
}

#[tokio::test]
async fn invalid_items_are_dead_lettered_and_can_be_moved() {
    let inbox_with_rule = Inbox::new("in").rule("item.n > 5", "large");
    let definitions = Definitions::default().inbox(inbox_with_rule).inbox(Inbox::new("large"));
    let kit = start_kit(
        "2027-01-04T00:00Z",
        Settings::default(),
        definitions.trigger(Trigger::new("t", "strict").inbox("in")),
    )
    .await;
    let payloads = [
        json!({"who": "a"}),
        json!({"n": 1}),
        json!({"n": 9, "who": "b"}),
        json!({"n": 1, "who": "c"}),
    ];
    let pushed = kit.push_all("in", &payloads).await.unwrap();
    kit.advance(SECOND).await;
    let dead_lettered = list_items(&kit, "in", ItemSelection::DeadLettered).await;
    let reasons: Vec<_> =
        dead_lettered.iter().map(|item| item.reason.as_deref().unwrap()).collect();
    assert!(
        reasons[0].contains("rule 1 of `in` failed") && reasons[1].contains("`who`"),
        "{reasons:?}"
    );

    let moved = kit.move_items("large", ItemSelection::Pending, "in", false).await.unwrap();
    assert_eq!(moved, pushed[2..3]);
    let result =
        kit.remove_items("in", ItemSelection::Ids(vec![dead_lettered[1].id, moved[0].id])).await;
    assert_eq!(result.unwrap_err().code(), Code::UnknownItem);
    assert_eq!(
        kit.remove_items("in", ItemSelection::Ids(vec![dead_lettered[1].id])).await.unwrap(),
        1
    );
    let mut options = Applying::default();
    options.prune = true;
    let error = kit.apply(&Definitions::default(), options).await.unwrap_err();
    assert!(error.to_string().contains("while it holds 1 items"), "{error}");

    // After this apply, the client's cached copy of the rules is stale.
    let fixed_definitions =
        Definitions::default().inbox(Inbox::new("in").rule("has(item.n)", "large"));
    kit.apply(&fixed_definitions, Applying::default()).await.unwrap();
    assert_eq!(kit.push("in", &payloads[3]).await.unwrap().inbox.as_deref(), Some("large"));
    kit.move_items("in", ItemSelection::DeadLettered, "in", false).await.unwrap();
    kit.advance(SECOND).await;
    assert_eq!(kit.inputs(STRICT), [payloads[3].clone(), payloads[0].clone()]);
    let sizes: Vec<_> = kit
        .inspect()
        .list_inboxes()
        .await
        .unwrap()
        .iter()
        .map(|inbox| (inbox.pending_count, inbox.dead_lettered_count))
        .collect();
    assert_eq!(sizes, [(0, 0), (2, 0)]);
}

#[tokio::test]
async fn apply_error_names_the_missing_definition_and_lists_valid_names() {
    let kit = start_kit_with_trigger(build_inbox_trigger(), "2027-01-04T00:00Z").await;
    let build_definitions =
        |activity, inbox| Definitions::default().trigger(Trigger::new("u", activity).inbox(inbox));
    let unused_inbox = Inbox::new("spare");
    for (definitions, expected_message) in [
        (build_definitions("post", "inn"), "no inbox `inn` is declared; the inboxes are `in`"),
        (build_definitions("post", "in"), "would be taken by trigger u and trigger t"),
        (
            build_definitions("hook", "spare").inbox(unused_inbox.clone()),
            "flows are `batch`, `post`, `strict`",
        ),
        (
            build_definitions("psot", "spare").inbox(unused_inbox.clone()),
            "unknown activity `psot`; the external",
        ),
        (Definitions::default().inbox(unused_inbox.rule("true", "nowhere")), "no inbox `nowhere`"),
        (Definitions::default().activity(STREAMING_FLOW), "no inbox `feed`"),
        (
            Definitions::default().trigger(build_cron_trigger("0 0 30 2 *", json!(1))),
            "none of its times",
        ),
    ] {
        let error = kit.apply(&definitions, Applying::default()).await.unwrap_err().to_string();
        assert!(error.contains(expected_message), "{error}");
    }
    assert_eq!(kit.inspect().list_inboxes().await.unwrap().len(), 1);
    assert_eq!(kit.inspect().list_triggers().await.unwrap().len(), 1);
}

#[tokio::test]
async fn item_starts_a_flow_as_its_input_or_as_its_only_item() {
    let kit =
        start_kit_with_trigger(Trigger::new("t", "batch").inbox("in"), "2027-01-04T00:00Z").await;
    for item in [json!({"items": [1, 2]}), json!({"n": 3})] {
        kit.push("in", item).await.unwrap();
        kit.advance(SECOND).await;
    }
    assert_eq!(kit.inputs(POST), [json!(1), json!(2), json!({"n": 3})]);
}

#[tokio::test]
async fn streaming_flow_deletes_old_batches_and_its_after_hook_counts_every_item() {
    let settings = build_settings(HOUR);
    let definitions = Definitions::default().inbox(Inbox::new("feed")).activity(STREAMING_FLOW);
    let kit = start_kit("2027-01-04T00:00Z", settings, definitions).await;
    kit.push_all("feed", (0..300).map(|index| json!({"n": index}))).await.unwrap();
    let flow = kit.start(STREAMING_FLOW, Batch::from_source()).await.unwrap();
    kit.advance(HOUR).await;
    kit.push("feed", json!({"fail": 1})).await.unwrap();
    kit.advance(HOUR * 3).await;
    let mut activities: Vec<_> =
        list_runs(&kit).await.into_iter().map(|run| run.activity).collect();
    activities.sort();
    assert_eq!(activities, ["hook", "hook", "streaming"]);
    assert!(
        list_items(&kit, "feed", ItemSelection::DeadLettered).await[0]
            .reason
            .as_ref()
            .unwrap()
            .contains("injected failure")
    );

    for _ in 0..3 {
        kit.push("feed", json!({"sleep_seconds": 60})).await.unwrap();
        kit.advance(SECOND).await;
    }
    kit.cancel(flow).await.unwrap();
    kit.advance(SECOND * 30).await;
    assert_eq!(
        (kit.show(flow).await.unwrap().status, kit.inputs(HOOK).len()),
        (Status::Cancelled, 1)
    );
    kit.advance(SECOND * 60).await;
    let [_, after] = &kit.inputs(HOOK)[..] else { panic!("{:?}", kit.inputs(HOOK)) };
    assert_eq!([&after["done"], &after["failed"]], [302, 1]);
    assert_eq!(
        (kit.inputs(POST).len(), list_items(&kit, "feed", ItemSelection::Pending).await.len()),
        (303, 1)
    );
}

#[tokio::test]
async fn unfinished_items_of_a_cancelled_batch_are_dead_lettered() {
    let definitions = Definitions::default().inbox(Inbox::new("feed")).activity(STREAMING_FLOW);
    let kit = start_kit("2027-01-04T00:00Z", Settings::default(), definitions).await;
    let payloads = [0, 600, 1, 0, 0, 0].map(|seconds| json!({"sleep_seconds": seconds}));
    kit.push_all("feed", &payloads).await.unwrap();
    kit.start(STREAMING_FLOW, Batch::from_source()).await.unwrap();
    kit.advance(SECOND * 10).await;
    let unfinished_run = list_runs(&kit)
        .await
        .into_iter()
        .find(|run| run.activity == "post" && run.ended_at.is_none());
    kit.cancel(unfinished_run.unwrap().parent.unwrap()).await.unwrap();
    kit.advance(SECOND).await;
    let dead_lettered = list_items(&kit, "feed", ItemSelection::DeadLettered).await;
    assert_eq!(
        Vec::from_iter(dead_lettered.iter().map(|item| item.item.decode::<Value>().unwrap())),
        payloads[1..3]
    );
}

#[tokio::test]
async fn skipped_time_stays_skipped_when_the_calendar_changes() {
    let monthly = build_cron_trigger("0 6 1 * *", json!({}));
    let kit = start_kit_with_trigger(
        monthly.clone().calendar("UTC", &[], &[date(2027, 1, 1)]),
        "2026-12-31T00:00Z",
    )
    .await;
    kit.advance(HOUR * 24 * 20).await;
    kit.apply(&Definitions::default().trigger(monthly), Applying::default()).await.unwrap();
    kit.advance(HOUR * 24 * 13).await;
    assert_eq!(kit.inputs(POST).len(), 1);
    assert_eq!(list_creation_times(&kit).await, [parse_timestamp("2027-02-01T06:00Z")]);
}
