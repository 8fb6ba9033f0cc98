//! Truncation of long run logs.

use runtree_tests::{TestEnvironment, on_both_backends, wait_until};

use crate::FIXTURE_BINARY;

on_both_backends! {
    binary = FIXTURE_BINARY;

    async fn each_attempt_retains_the_head_and_the_tail_of_its_log(env: TestEnvironment) {
        env.write_file(
            "runtree.toml",
            "
            [activity.noisy]
            command = ['sh', '-c', 'exec >&2; echo first; seq 50000; echo traceback; exit 1']
            attempts = 6
            backoff = '1ms'
        ",
        );
        let _worker = env.start_worker(&[]).await;
        let id = env.run_cli(&["start", "noisy"]).await.parse_run_id();
        env.wait_for_run(id).await;
        let log = env.client.logs(id).await.unwrap();
        for attempt in 1..=6 {
            let lines = Vec::from_iter(
                log.iter().filter(|line| line.attempt == attempt).map(|line| &*line.text),
            );
            let last_index = lines.iter().position(|text| *text == "traceback").unwrap();
            assert_eq!(lines[0], "first");
            assert_eq!(lines[last_index - 1], "50000");
            let notice =
                lines.iter().find(|text| text.contains("lines were dropped here")).unwrap();
            let dropped_count: usize = notice.split(' ').next().unwrap().parse().unwrap();
            assert_eq!(dropped_count + last_index, 50_002);
            assert!(lines.len() < if attempt < 6 { 14_000 } else { 1_000 }, "{}", lines.len());
        }
    }

    async fn log_tail_of_a_running_attempt_is_readable(env: TestEnvironment) {
        env.write_file(
            "runtree.toml",
            "activity.noisy.command = ['sh', '-c', 'exec >&2; seq 50000; sleep 600']",
        );
        let _worker = env.start_worker(&[]).await;
        let id = env.run_cli(&["start", "noisy"]).await.parse_run_id();
        let get_last_line = async || env.client.logs(id).await.unwrap().pop().map(|line| line.text);
        wait_until("the last line is stored", async || {
            get_last_line().await.as_deref() == Some("50000")
        })
        .await;
    }
}
