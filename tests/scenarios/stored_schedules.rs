//! Stored schedules that an earlier release accepted.

use runtree_core::{
    Id,
    schema::{Commit, RecordKind},
};
use runtree_tests::{TestEnvironment, on_both_backends};

use crate::FIXTURE_BINARY;

on_both_backends! {
    binary = FIXTURE_BINARY;

    async fn stored_schedule_that_fails_validation_keeps_firing_with_a_warning(
        env: TestEnvironment,
    ) {
        env.write_file(
            "runtree.toml",
            r#"
            activity.tick = { command = ["true"], external = true }
            trigger.t = { activity = "tick", cron = "*/060 * * * *" }
        "#,
        );
        env.run_cli(&["apply"]).await.expect_success();
        let store = env.connect_store().await;
        let mut record =
            store.read_all_records(RecordKind::Trigger).await.unwrap().remove(0).to_vec();
        let offset = record.windows(5).position(|window| window == b"*/060").unwrap();
        record[offset..offset + 5].copy_from_slice(b"*/120");
        let key = RecordKind::Trigger
            .to_key(Id::from_name_parts(&["t"]).with_shard(runtree_core::schema::CATALOG_SHARD));
        let commit =
            Commit { shard: key.id.shard(), puts: vec![(key, record.into())], ..Commit::default() };
        store.commit(&commit).await.unwrap();
        env.write_file("runtree.toml", "");

        let trigger = env.run_cli(&["trigger", "list", "--json"]).await.parse_json();
        assert!(trigger["fault"].is_null(), "{trigger}");
        assert!(trigger["next_at"].is_string(), "{trigger}");
        let report = env.run_cli(&["doctor"]).await.stdout;
        assert!(report.contains("0 */2 * * *"), "{report}");
    }
}
