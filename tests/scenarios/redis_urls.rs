//! The database and the Sentinel credentials in `redis_url`.

use runtree_tests::{Backend, Server, TestEnvironment, run_program, run_with_timeout};

use crate::FIXTURE_BINARY;

const RUN_ADD_FIVE: [&str; 4] = ["run", "add-five", "--input", "1"];

/// Returns the names of the databases that have keys, such as `db5`, and deletes all keys.
async fn take_used_databases(redis: &Server) -> Vec<String> {
    let port = redis.port.to_string();
    let keyspace = run_program("redis-cli", &["-p", &port, "info", "keyspace"]).await;
    run_program("redis-cli", &["-p", &port, "flushall"]).await;
    keyspace.lines().filter_map(|line| Some(line.split_once(':')?.0.to_owned())).collect()
}

#[tokio::test]
async fn db_parameter_selects_the_database_in_every_url_form() {
    run_with_timeout(async {
        let redis = Server::start_redis(&[]).await;
        let sentinel = Server::start_sentinel(&redis, &[]).await;
        let mut env = TestEnvironment::new(Backend::Servers, FIXTURE_BINARY).await;
        for (url, expected) in [
            (format!("{}?db=5", redis.url), "db5"),
            (format!("{}/6?db=6", redis.url), "db6"),
            (format!("{}/?protocol=resp3&db=7", redis.url), "db7"),
            (format!("{},localhost:{}?db=8", redis.url, redis.port), "db8"),
            (format!("redis+sentinel://127.0.0.1:{}/jobs?db=9", sentinel.port), "db9"),
            (format!("redis+sentinel://127.0.0.1:{}/jobs/10", sentinel.port), "db10"),
            (redis.url.clone(), "db0"),
        ] {
            env.set_variable("RUNTREE_REDIS_URL", &url);
            assert_eq!(env.run_cli(&RUN_ADD_FIVE).await.expect_success(), "6");
            assert_eq!(take_used_databases(&redis).await, [expected], "{url}");
        }
    })
    .await;
}

#[tokio::test]
async fn unknown_parameter_or_invalid_database_is_rejected_before_any_write() {
    run_with_timeout(async {
        let redis = Server::start_redis(&[]).await;
        let cluster_node = Server::start_redis(&[
            "--cluster-enabled",
            "yes",
            "--cluster-port",
            &runtree_tests::find_free_port().to_string(),
        ])
        .await;
        let mut env = TestEnvironment::new(Backend::Servers, FIXTURE_BINARY).await;
        for (server, suffix, expected_message) in [
            (&redis, "?database=5", "unknown parameter `database`"),
            (&redis, "/1?db=5", "path names database 1, and `db` names database 5"),
            (&redis, "?db=five", "must be an integer"),
            (&redis, "?db=16", "DB index is out of range"),
            (&cluster_node, "?db=5", "not allowed in cluster mode"),
        ] {
            env.set_variable("RUNTREE_REDIS_URL", format!("{}{suffix}", server.url));
            env.run_cli(&RUN_ADD_FIVE).await.expect_failure(2, expected_message);
            assert!(take_used_databases(server).await.is_empty());
        }
    })
    .await;
}

#[tokio::test]
async fn sentinel_accepts_separate_credentials() {
    run_with_timeout(async {
        let redis = Server::start_redis(&["--requirepass", "primary-s3cret"]).await;
        let config_lines = [
            "sentinel auth-pass jobs primary-s3cret",
            "requirepass s3cret+/=&%",
            "user observer on >user-s3cret +sentinel|get-master-addr-by-name",
        ];
        let sentinel = Server::start_sentinel(&redis, &config_lines).await;
        let url = format!("redis+sentinel://:primary-s3cret@127.0.0.1:{}/jobs", sentinel.port);
        let mut env = TestEnvironment::new(Backend::Servers, FIXTURE_BINARY).await;
        env.set_variable("RUST_LOG", "trace");
        for query in [
            "?sentinel_password=s3cret+/=%26%25",
            "?sentinel_username=observer&sentinel_password=user-s3cret&db=2",
        ] {
            env.set_variable("RUNTREE_REDIS_URL", format!("{url}{query}"));
            for command in [&RUN_ADD_FIVE[..], &["doctor"]] {
                let cli_output = env.run_cli(command).await;
                assert!(!format!("{cli_output:?}").contains("s3cret"), "{cli_output:?}");
                cli_output.expect_success();
            }
        }
        for query in ["", "?sentinel_password=wrong-s3cret"] {
            env.set_variable("RUNTREE_REDIS_URL", format!("{url}{query}"));
            let cli_output =
                env.run_cli(&RUN_ADD_FIVE).await.expect_failure(2, "sentinel_password");
            assert!(!cli_output.stderr.contains("s3cret"), "{cli_output:?}");
        }
    })
    .await;
}
