//! Servers that reject a connection or a write, and server configurations that runtree rejects.

use runtree::{Code, Json, Status};
use runtree_tests::{
    Backend, Server, TestEnvironment, get_shared_amqp_url, run_rabbitmqctl, run_with_timeout,
    scripted_activity::*,
};

use crate::FIXTURE_BINARY;

const SECRET: &str = "s3cr3t";

/// Sets `variable` to `url`, and asserts that a worker and a submit both fail with
/// `expected_message`. Neither may print the password, even at the `trace` log level.
async fn assert_url_is_rejected(
    env: &mut TestEnvironment,
    variable: &str,
    url: &str,
    expected_message: &str,
) {
    env.set_variable(variable, url);
    env.set_variable("RUST_LOG", "trace");
    for arguments in [&["worker"][..], &["start", "add-five", "--input", "1"]] {
        let cli_output = env.run_cli(arguments).await.expect_failure(2, expected_message);
        assert!(!cli_output.stderr.contains(SECRET), "{cli_output:?}");
    }
}

fn add_credentials(url: &str, user: &str) -> String {
    url.replace("://", &format!("://{user}:{SECRET}@"))
}

#[tokio::test]
async fn rabbitmq_access_errors_name_the_cause_and_omit_the_password() {
    run_with_timeout(async {
        let mut env = TestEnvironment::new(Backend::Servers, FIXTURE_BINARY).await;
        let url = get_shared_amqp_url();
        let user = env.client.settings().namespace.clone();
        let mut assert_rejected = async |url: String, expected_message| {
            assert_url_is_rejected(&mut env, "RUNTREE_AMQP_URL", &url, expected_message).await
        };
        assert_rejected(add_credentials(&url, "guest"), "refused the user name or password").await;
        run_rabbitmqctl(&["add_user", &user, SECRET]).await;
        assert_rejected(add_credentials(&url, &user) + "/nowhere", "no such vhost").await;
        assert_rejected(add_credentials(&url, &user), "no permission").await;
        run_rabbitmqctl(&["set_permissions", &user, "^$", "^$", "^$"]).await;
        assert_rejected(add_credentials(&url, &user), "no permission").await;
        assert_rejected(format!("amqp://guest:{SECRET}@[bad"), "URL is not valid").await;

        run_rabbitmqctl(&["set_permissions", &user, ".*", ".*", "^$"]).await;
        env.set_variable("RUNTREE_AMQP_URL", add_credentials(&url, &user));
        env.run_cli(&["worker"]).await.expect_failure(2, "no permission");
        assert!(env.list_runs().await.is_empty());

        // The documented permissions are sufficient, including for a deferred exchange.
        let namespace_pattern = format!(r"^{user}\.");
        run_rabbitmqctl(&[
            "set_permissions",
            &user,
            &namespace_pattern,
            &format!(r"{namespace_pattern}|^amq\.default$"),
            &namespace_pattern,
        ])
        .await;
        env.set_variable("RUST_LOG", "warn");
        let steps = r#"[{"Queue": ["success", [{"Mark": "released"}]]}]"#;
        let cli_output = env.run_cli(&["run", "play", "--park-after", "0", "--input", steps]).await;
        assert_eq!(cli_output.exit_code, Some(0));
        assert_eq!(cli_output.stderr, "");
        assert_eq!(env.count_events("released"), 1);
    })
    .await;
}

#[tokio::test]
async fn redis_access_errors_name_the_cause_and_omit_the_password() {
    run_with_timeout(async {
        let mut env = TestEnvironment::new(Backend::Servers, FIXTURE_BINARY).await;
        let password = format!(">{SECRET}");
        let acl_arguments = [
            &["--requirepass", "other"][..],
            &["--user", "reader", "on", &password, "~*", "&*", "+@all", "-@scripting"],
            &["--user", "wrong-prefix", "on", &password, "~elsewhere:*", "&*", "+@all"],
        ];
        let redis = Server::start_redis(&acl_arguments.concat()).await;
        let mut assert_rejected = async |url: &str, expected_message| {
            assert_url_is_rejected(&mut env, "RUNTREE_REDIS_URL", url, expected_message).await
        };
        assert_rejected(&redis.url, "requires a password").await;
        assert_rejected(
            &add_credentials(&redis.url, "default"),
            "refused the user name or password",
        )
        .await;
        assert_rejected(&add_credentials(&redis.url, "reader"), "no permission").await;
        assert_rejected(&add_credentials(&redis.url, "wrong-prefix"), "no permission").await;

        env.set_variable("RUNTREE_REDIS_URL", add_credentials(&redis.url, "reader"));
        drop(redis);
        let cli_output = env.run_cli(&["list"]).await.expect_failure(3, "cannot be reached");
        assert!(!cli_output.stderr.contains(SECRET));
    })
    .await;
}

#[tokio::test]
async fn non_durable_redis_is_rejected_even_if_the_config_command_is_disabled() {
    run_with_timeout(async {
        let mut env = TestEnvironment::new(Backend::Servers, FIXTURE_BINARY).await;
        let start_redis = async |settings: &[&str]| {
            Server::start_redis(&[settings, &["--rename-command", "CONFIG", ""]].concat()).await
        };
        let evicting_redis = start_redis(&["--maxmemory-policy", "allkeys-lru"]).await;
        let redis_without_aof = start_redis(&["--appendonly", "no"]).await;
        assert_url_is_rejected(
            &mut env,
            "RUNTREE_REDIS_URL",
            &evicting_redis.url,
            "maxmemory-policy noeviction",
        )
        .await;
        assert_url_is_rejected(
            &mut env,
            "RUNTREE_REDIS_URL",
            &redis_without_aof.url,
            "appendonly yes",
        )
        .await;

        env.set_variable("RUNTREE_ALLOW_DATA_LOSS", "true");
        assert_eq!(env.run_cli(&["run", "add-five", "--input", "1"]).await.expect_success(), "6");
        let durable_redis = start_redis(&[]).await;
        env.set_variable("RUNTREE_ALLOW_DATA_LOSS", "false");
        env.set_variable("RUNTREE_REDIS_URL", &durable_redis.url);
        assert_eq!(env.run_cli(&["run", "add-five", "--input", "1"]).await.expect_success(), "6");
    })
    .await;
}

#[tokio::test]
async fn concurrent_submits_share_one_capacity_check() {
    run_with_timeout(async {
        let redis = Server::start_redis(&[]).await;
        let server_urls = Some([redis.url.clone(), get_shared_amqp_url()]);
        let env = TestEnvironment::with_urls(server_urls, FIXTURE_BINARY).await;
        let submit_run = async || env.client.start(ADD_FIVE, 1).await.unwrap();
        submit_run().await;
        // The result of a capacity check is cached for one second.
        tokio::time::sleep(std::time::Duration::from_millis(1_100)).await;
        let mut connection = redis::Client::open(&*redis.url).unwrap().get_connection().unwrap();
        redis::cmd("CONFIG").arg("RESETSTAT").exec(&mut connection).unwrap();
        // The submit that starts the check is never polled again, and must not block the others.
        let mut stalled_submit = Box::pin(submit_run());
        assert!(futures_util::poll!(&mut stalled_submit).is_pending());
        futures_util::future::join_all((0..64).map(|_| submit_run())).await;
        let stats: String = redis::cmd("INFO").arg("commandstats").query(&mut connection).unwrap();
        assert!(stats.contains("cmdstat_time:calls=1,"), "{stats}");
    })
    .await;
}

#[tokio::test]
async fn nearly_full_redis_rejects_new_roots_and_finishes_accepted_runs() {
    run_with_timeout(async {
        let redis = Server::start_redis(&["--maxmemory", "12mb"]).await;
        let server_urls = Some([redis.url.clone(), get_shared_amqp_url()]);
        let env = TestEnvironment::with_urls(server_urls, FIXTURE_BINARY).await;
        let value = Json::encode(&"x".repeat(50_000)).unwrap();
        let mut accepted_ids = Vec::new();
        let error = loop {
            match env.client.start(ECHO, value.clone()).await {
                Ok(id) => accepted_ids.push(id),
                Err(error) => break error,
            }
            assert!(accepted_ids.len() < 300, "Redis accepted more inputs than fit in maxmemory");
        };
        assert_eq!(error.code(), Code::TableFull, "{error}");
        assert!(accepted_ids.len() > 50);

        // Also flush the script cache, as a restart would.
        let mut connection = redis::Client::open(&*redis.url).unwrap().get_connection().unwrap();
        redis::cmd("SCRIPT").arg("FLUSH").exec(&mut connection).unwrap();
        let _worker = env.start_worker(&[]).await;
        let outcomes = env.client.wait_all(accepted_ids).await.unwrap();
        assert!(outcomes.iter().all(|outcome| outcome.status() == Status::Succeeded));
    })
    .await;
}
