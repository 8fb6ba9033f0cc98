//! TLS with a private certificate authority, the documented permissions, secrets in files, and
//! namespace isolation.

use futures_util::StreamExt;
use runtree::{Code, Status::*};
use runtree_core::schema::Commit;
use runtree_tests::{
    Backend, Server, TestEnvironment, find_free_port, run_program, run_with_timeout,
    scripted_activity::*,
};

use crate::FIXTURE_BINARY;

/// Writes `NAME.pem` and `NAME.key`, signed by `issuer`, or self-signed if it is `None`.
async fn create_certificate(env: &TestEnvironment, name: &str, issuer: Option<&str>) {
    let get_path = |name: &str| env.get_path(name).display().to_string();
    let mut arguments = format!(
        "req -x509 -newkey rsa:2048 -nodes -subj /CN={name} -out {0}.pem -keyout {0}.key",
        get_path(name)
    );
    if let Some(issuer) = issuer {
        arguments += &format!(" -CA {0}.pem -CAkey {0}.key", get_path(issuer));
        arguments += " -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1";
    }
    run_program("openssl", &Vec::from_iter(arguments.split(' '))).await;
}

/// Returns the arguments that follow `prefix` in a code block of docs/servers.md.
fn read_documented_arguments(prefix: &str) -> Vec<&'static str> {
    let (_, after_prefix) = include_str!("../../docs/servers.md").split_once(prefix).unwrap();
    let command = after_prefix.split("```").next().unwrap();
    command
        .split_whitespace()
        .map(|argument| argument.trim_matches('\''))
        .filter(|argument| *argument != "\\")
        .collect()
}

#[tokio::test]
async fn tls_works_with_the_documented_permissions_and_secrets_in_files() {
    run_with_timeout(async {
        let mut env = TestEnvironment::new(Backend::Embedded, FIXTURE_BINARY).await;
        for (name, issuer) in [
            ("ca", None),
            ("other", None),
            ("server", Some("ca")),
            ("client", Some("ca")),
            ("untrusted", Some("other")),
        ] {
            create_certificate(&env, name, issuer).await;
        }
        let [ca_path, certificate_path, key_path] = ["ca.pem", "server.pem", "server.key"]
            .map(|name| env.get_path(name).display().to_string());
        let redis_port = find_free_port();
        let amqp_port = find_free_port();
        let tls_arguments = format!(
            "--tls-port {redis_port} --tls-ca-cert-file {ca_path} \
             --tls-cert-file {certificate_path} --tls-key-file {key_path}"
        );
        let user_arguments = [
            &["--user", "runtree", "on", ">s3cr3t"][..],
            &read_documented_arguments("ACL SETUSER runtree on '>PASSWORD'"),
        ]
        .concat();
        let redis_arguments = [Vec::from_iter(tls_arguments.split(' ')), user_arguments].concat();
        let _redis = Server::start_redis(&redis_arguments).await;
        let rabbitmq_config = format!(
            "listeners.ssl.1 = 127.0.0.1:{amqp_port}\n\
             ssl_options.cacertfile = {ca_path}\n\
             ssl_options.certfile = {certificate_path}\n\
             ssl_options.keyfile = {key_path}\n\
             ssl_options.verify = verify_peer\n\
             ssl_options.fail_if_no_peer_cert = true"
        );
        let rabbitmq = Server::start_rabbitmq(&[&rabbitmq_config]).await;
        rabbitmq.run_rabbitmqctl(&["await_startup"]).await;
        rabbitmq.run_rabbitmqctl(&["add_user", "runtree", "s3cr3t"]).await;
        let permissions = read_documented_arguments("rabbitmqctl set_permissions");
        rabbitmq.run_rabbitmqctl(&[vec!["set_permissions"], permissions].concat()).await;

        let endpoints = [("redis-url", "rediss", redis_port), ("amqp-url", "amqps", amqp_port)];
        let build_url = |scheme: &str, port: u16, query: &str| {
            format!("{scheme}://runtree:s3cr3t@127.0.0.1:{port}?{query}\n")
        };
        let valid_query = "cacertfile=ca.pem&certfile=client.pem&keyfile=client.key";
        for (url_file, scheme, port) in endpoints {
            env.write_file(url_file, &build_url(scheme, port, valid_query));
        }
        env.set_variable("RUNTREE_REDIS_URL_FILE", "redis-url");
        env.set_variable("RUNTREE_AMQP_URL_FILE", "amqp-url");
        env.set_variable("RUNTREE_NAMESPACE", "runtree");
        env.set_variable("RUNTREE_DATA", "");
        let steps = r#"[{"Queue": ["success", [{"Mark": "released"}]]}, {"Start": []}, "Wait"]"#;
        let cli_output = env.run_cli(&["run", "play", "--park-after", "0", "--input", steps]).await;
        assert_eq!(cli_output.exit_code, Some(0));
        assert_eq!(cli_output.stderr, "");
        assert_eq!(env.count_events("released"), 1);
        for arguments in [&["list"][..], &["activities"], &["rejected", "list"], &["doctor"]] {
            assert!(!env.run_cli(arguments).await.expect_success().contains("s3cr3t"));
        }

        env.set_variable("RUST_LOG", "trace");
        for (url_file, scheme, port) in endpoints {
            for (query, expected_message) in [
                (valid_query.replace("ca.pem", "other.pem"), "is not trusted"),
                (valid_query.replace("client", "untrusted"), "requires a client certificate"),
                ("cacertfile=ca.pem".into(), "requires a client certificate"),
                (valid_query.replace("ca.pem", "none.pem"), "none.pem"),
            ] {
                env.write_file(url_file, &build_url(scheme, port, &query));
                let cli_output = env.run_cli(&["worker"]).await.expect_failure(2, expected_message);
                assert!(!cli_output.stderr.contains("s3cr3t"));
            }
            env.write_file(url_file, &build_url(scheme, port, valid_query));
        }
        env.set_variable("RUNTREE_NAMESPACE", "other");
        env.run_cli(&["list"]).await.expect_failure(2, "no permission");
    })
    .await;
}

#[tokio::test]
async fn namespaces_are_isolated() {
    run_with_timeout(async {
        let first_env = TestEnvironment::new(Backend::Servers, FIXTURE_BINARY).await;
        let second_env = TestEnvironment::new(Backend::Servers, FIXTURE_BINARY).await;
        let _worker = second_env.start_worker(&[]).await;
        // The same idempotency key yields the same run id in both namespaces.
        let steps = vec![record_event("first")];
        let id = first_env.client.start(SCRIPTED_ACTIVITY, steps).key("k").await.unwrap();
        assert_eq!(second_env.client.cancel(id).await.unwrap_err().code(), Code::UnknownRun);
        let steps = vec![record_event("second")];
        second_env.client.call(SCRIPTED_ACTIVITY, steps).key("k").await.unwrap();

        assert_eq!(first_env.get_run(id).await.status, Pending);
        assert_eq!(second_env.read_events(), ["second"]);
        assert!(first_env.client.workers().await.unwrap().is_empty());
        assert_eq!(first_env.list_runs().await.len(), 1);
        assert_eq!(second_env.list_runs().await.len(), 1);
        first_env.run_cli(&["start", "nothing-like-it"]).await.expect_failure(2, "nothing-like-it");
    })
    .await;
}

#[tokio::test]
async fn notifications_do_not_cross_redis_databases() {
    run_with_timeout(async {
        let redis = Server::start_redis(&[]).await;
        let amqp_url = runtree_tests::get_shared_amqp_url();
        let mut stores = Vec::new();
        for database in [0, 1] {
            let urls = [format!("{}/{database}", redis.url), amqp_url.clone()];
            let env = TestEnvironment::with_settings(
                Some(urls),
                &[("namespace", "same")],
                FIXTURE_BINARY,
            )
            .await;
            stores.push(env.connect_store().await);
        }
        let mut notifications = stores[0].subscribe_to_notifications().await.unwrap();
        for (store, payload) in stores.iter().zip(["own", "foreign"]).rev() {
            store
                .commit(&Commit { notification: Some(payload.into()), ..Commit::default() })
                .await
                .unwrap();
        }
        assert_eq!(notifications.next().await.unwrap(), "own");
    })
    .await;
}
