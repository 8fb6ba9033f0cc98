//! The settings and definitions that a namespace stores.

use std::time::Duration;

use runtree::{Code, Json};
use runtree_tests::{TestEnvironment, on_both_backends, scripted_activity::*, wait_until};

use crate::FIXTURE_BINARY;

async fn get_retention_report(env: &TestEnvironment) -> String {
    let report = env.run_cli(&["doctor"]).await.stdout;
    report.lines().find(|line| line.contains("max_bytes")).unwrap().into()
}

on_both_backends! {
    binary = FIXTURE_BINARY;

    async fn only_apply_lowers_the_stored_retention(env: TestEnvironment) {
        let _worker = env.start_worker(&["--retention", "90d"]).await;
        env.client.call_all(ADD_FIVE, 0..30).await.unwrap();
        let _other_workers =
            [env.start_worker(&["--retention", "1s"]).await, env.start_worker(&[]).await];
        env.run_cli(&["run", "play", "--input", r#"[{"SleepMs": 3000}]"#, "--retention", "1s"])
            .await
            .expect_success();
        assert_eq!(env.list_runs().await.len(), 31);
        assert!(get_retention_report(&env).await.contains("retention = 90days"));

        env.write_file("runtree.toml", "retention = '1s'");
        let stdout = env.run_cli(&["apply", "--dry-run"]).await.expect_success();
        assert_eq!(stdout, "~ settings\n    retention: 90days → 1s");
        assert!(get_retention_report(&env).await.contains("retention = 90days"));
        env.run_cli(&["apply"]).await.expect_success();
        wait_until("all runs are deleted", async || env.list_runs().await.is_empty()).await;
    }

    async fn defaults_and_the_run_subcommand_never_change_a_stored_setting(env: TestEnvironment) {
        let _worker = env.start_worker(&["--retention", "1h"]).await;
        let _default_worker = env.start_worker(&[]).await;
        env.run_cli(&["run", "echo", "--retention", "30d"]).await.expect_success();
        assert!(get_retention_report(&env).await.contains("retention = 1h,"));
        let _explicit_worker = env.start_worker(&["--retention", "7d"]).await;
        assert!(get_retention_report(&env).await.contains("retention = 7days,"));
    }

    async fn stored_max_payload_applies_to_every_process(mut env: TestEnvironment) {
        let _default_worker = env.start_worker(&["--only", "echo"]).await;
        let large_value = Json::encode(&"x".repeat(2 << 20)).unwrap();
        assert_eq!(
            env.client.start(ECHO, large_value.clone()).await.unwrap_err().code(),
            Code::OverLimit
        );
        env.set_variable("RUNTREE_MAX_PAYLOAD", "4MiB");
        let _worker = env.start_worker(&["--only", "play"]).await;
        tokio::time::sleep(Duration::from_secs(4)).await;
        assert_eq!(env.client.call(ECHO, large_value.clone()).await.unwrap(), large_value);
    }
}

#[cfg(feature = "server-tests")]
mod servers_only {
    use std::sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    };

    use runtree_tests::{Server, get_shared_amqp_url, run_with_timeout};
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::{TcpListener, TcpStream},
    };

    use super::*;

    #[tokio::test]
    async fn workers_register_again_after_the_store_is_flushed() {
        run_with_timeout(async {
            let redis = Server::start_redis(&[]).await;
            let server_urls = Some([redis.url.clone(), get_shared_amqp_url()]);
            let env = TestEnvironment::with_urls(server_urls, FIXTURE_BINARY).await;
            env.write_file("runtree.toml", "inbox.orders = {}");
            let _worker = env.start_worker(&["--retention", "90d"]).await;
            redis::cmd("FLUSHALL").exec(&mut redis::Client::open(&*redis.url).unwrap()).unwrap();
            wait_until("the catalog is restored", async || {
                env.client.find_external_activity("add-five").await.is_ok()
            })
            .await;
            assert_eq!(env.client.call(ADD_FIVE, 1).await.unwrap(), 6);
            env.client.push("orders", 1).await.unwrap();
            assert!(get_retention_report(&env).await.contains("retention = 90days"));
        })
        .await;
    }

    #[tokio::test]
    async fn prune_deletes_the_queues_of_an_unused_activity() {
        run_with_timeout(async {
            let env = TestEnvironment::new(runtree_tests::Backend::Servers, FIXTURE_BINARY).await;
            env.write_file(
                "runtree.toml",
                "activity.unused.command = ['true']\nactivity.backlogged.command = ['true']",
            );
            env.run_cli(&["apply"]).await.expect_success();
            let mut worker = env.start_worker(&["--only", "unused,backlogged"]).await;
            worker.send_signal(rustix::process::Signal::TERM);
            worker.wait_for_exit().await;
            env.run_cli(&["start", "backlogged"]).await.parse_run_id();
            env.write_file("runtree.toml", "");
            env.run_cli(&["apply", "--prune"]).await.expect_success();
            let queues = runtree_tests::run_rabbitmqctl(&["list_queues", "name"]).await;
            let has_queue =
                |name| queues.contains(&format!("{}.{name}", env.client.settings().namespace));
            assert!(!has_queue("roots.unused"));
            assert!(!has_queue("children.unused"));
            assert!(has_queue("roots.backlogged"));
        })
        .await;
    }

    /// Proxies connections to Redis. After the first request that contains `marker`, it closes that
    /// connection instead of forwarding the reply.
    async fn drop_one_reply(listener: TcpListener, redis_port: u16, marker: &'static str) {
        let has_dropped = Arc::new(AtomicBool::new(false));
        while let Ok((mut client, _)) = listener.accept().await {
            let has_dropped = has_dropped.clone();
            tokio::spawn(async move {
                let mut server = TcpStream::connect(("127.0.0.1", redis_port)).await?;
                let mut request = [0; 1 << 16];
                let mut reply = [0; 1 << 16];
                let mut should_drop_reply = false;
                loop {
                    tokio::select! {
                        size = client.read(&mut request) => {
                            let request = &request[..size?];
                            if request.is_empty() {
                                return Ok::<_, std::io::Error>(());
                            }
                            if String::from_utf8_lossy(request).contains(marker)
                                && !has_dropped.swap(true, Relaxed)
                            {
                                should_drop_reply = true;
                            }
                            server.write_all(request).await?;
                        }
                        size = server.read(&mut reply) => match size? {
                            size if size == 0 || should_drop_reply => return Ok(()),
                            size => client.write_all(&reply[..size]).await?,
                        },
                    }
                }
            });
        }
    }

    #[tokio::test]
    async fn apply_reports_its_changes_after_a_lost_reply() {
        run_with_timeout(async {
            let redis = Server::start_redis(&[]).await;
            let server_urls = Some([redis.url.clone(), get_shared_amqp_url()]);
            let mut env = TestEnvironment::with_urls(server_urls, FIXTURE_BINARY).await;
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            env.set_variable(
                "RUNTREE_REDIS_URL",
                format!("redis://{}", listener.local_addr().unwrap()),
            );
            tokio::spawn(drop_one_reply(listener, redis.port, "new-activity"));
            env.write_file("runtree.toml", "activity.new-activity.manual = true");
            assert!(env.run_cli(&["apply"]).await.expect_success().starts_with("+ new-activity"));
        })
        .await;
    }
}
