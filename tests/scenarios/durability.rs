//! A commit is acknowledged only after it is fsynced or replicated, in every Redis topology.

use std::time::{Duration, Instant};

use futures_util::future::{join_all, try_join_all};
use runtree::{Code, Problem, Status};
use runtree_core::{SHARD_COUNT, Shard, schema::Commit};
use runtree_storage::StateStore;
use runtree_tests::{
    Backend, Proxy, Server, TestEnvironment, find_free_port, get_shared_amqp_url, run_program,
    run_with_timeout, scripted_activity::*, wait_until,
};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpListener,
    time::{sleep, timeout},
};

use crate::{FIXTURE_BINARY, SHORT_LEASE};

const RUN_ADD_FIVE: [&str; 4] = ["run", "add-five", "--input", "1"];
const START_ADD_FIVE: [&str; 4] = ["start", "add-five", "--input", "1"];
const RESET_HINT: &str = "redis_replicas = 0";
/// Longer than a process caches the result of its last inspection of Redis.
const INSPECTION_DELAY: Duration = Duration::from_millis(1_200);

/// Splits `settings` at spaces into arguments of `redis-server`.
async fn start_redis(settings: &str) -> Server {
    let settings = format!("--repl-diskless-sync-delay 0 {settings}");
    Server::start_redis(&Vec::from_iter(settings.split_whitespace())).await
}

async fn send_command(server: &Server, command: &str) -> String {
    let arguments = format!("-p {} {command}", server.port);
    run_program("redis-cli", &Vec::from_iter(arguments.split(' '))).await
}

async fn wait_for_reply(server: &Server, command: &str, expected: &str) {
    let has_reply = async || send_command(server, command).await.contains(expected);
    wait_until(&format!("the reply to `{command}` contains {expected}"), has_reply).await;
}

/// Makes `replica` replicate the server at `primary_url`, and waits for the initial sync.
async fn attach_replica(replica: &Server, primary_url: &str) {
    let (_, port) = primary_url.rsplit_once(':').unwrap();
    send_command(replica, &format!("replicaof 127.0.0.1 {port}")).await;
    wait_for_reply(replica, "info replication", "master_link_status:up").await;
}

async fn start_replicated_pair(settings: &str) -> (Server, Server) {
    let (primary, replica) = tokio::join!(start_redis(settings), start_redis(settings));
    attach_replica(&replica, &primary.url).await;
    // Redis streams writes only after the replica's first acknowledgement.
    send_command(&primary, "set synced yes").await;
    wait_for_reply(&replica, "get synced", "yes").await;
    (primary, replica)
}

async fn create_environment(redis_url: &str, settings: &[(&str, &str)]) -> TestEnvironment {
    TestEnvironment::with_settings(
        Some([redis_url.into(), get_shared_amqp_url()]),
        settings,
        FIXTURE_BINARY,
    )
    .await
}

/// Creates an environment whose processes use `redis_url`. Its client uses the shared Redis.
async fn create_cli_environment(redis_url: &str) -> TestEnvironment {
    let mut env = TestEnvironment::new(Backend::Servers, FIXTURE_BINARY).await;
    env.set_variable("RUNTREE_REDIS_URL", redis_url);
    env
}

async fn commit_to_shard(store: &dyn StateStore, shard: Shard) -> Result<(), Problem> {
    let commit = Commit { shard, counter_deltas: vec![("test".into(), 0)], ..Commit::default() };
    store.commit(&commit).await.map(drop)
}

async fn wait_until_writable(store: &dyn StateStore) {
    wait_until("the state store is writable", async || store.check_writable().await.is_ok()).await;
}

async fn wait_until_writes_are_rejected(store: &dyn StateStore, expected_message: &str) {
    let has_message = |error: Problem| error.to_string().contains(expected_message);
    wait_until(expected_message, async || store.check_writable().await.is_err_and(has_message))
        .await;
    assert_eq!(commit_to_shard(store, 0).await.unwrap_err().code(), Code::Unreachable);
}

/// Asserts the exit status of `doctor`, and the level and text of its durability finding.
async fn assert_doctor_reports(env: &TestEnvironment, exit_code: i32, level: &str, text: &str) {
    let report = env.run_cli(&["doctor"]).await;
    let is_expected =
        |line: &str| line.starts_with(level) && line.contains("durability") && line.contains(text);
    assert_eq!(report.exit_code, Some(exit_code), "{report:?}");
    assert!(report.stdout.lines().any(is_expected), "{report:?}");
}

#[tokio::test]
async fn lost_replica_blocks_writes_across_restarts_until_redis_replicas_is_0() {
    run_with_timeout(async {
        let (mut primary, replica) = tokio::join!(start_redis(""), start_redis(""));
        let mut env = create_environment(&primary.url, &[]).await;
        let _worker = env.start_worker(&[]).await;
        // Only the idle worker can notice the replica.
        attach_replica(&replica, &primary.url).await;
        wait_for_reply(&primary, "keys *:replication", "replication").await;
        drop(replica);
        primary.kill().await;
        primary.start().await;
        wait_for_reply(&primary, "info persistence", "\nloading:0").await;

        env.run_cli(&START_ADD_FIVE).await.expect_failure(3, RESET_HINT);
        assert_doctor_reports(&env, 2, "fault", RESET_HINT).await;
        assert!(env.list_runs().await.is_empty());

        env.set_variable("RUNTREE_REDIS_REPLICAS", "0");
        env.run_cli(&["list"]).await.expect_success();
        assert_eq!(env.client.call(ADD_FIVE, 1).await.unwrap(), 6);
    })
    .await;
}

#[tokio::test]
async fn promoted_primary_accepts_unreplicated_writes_until_a_replica_attaches() {
    run_with_timeout(async {
        let (mut first_redis, second_redis) = start_replicated_pair("").await;
        let env = create_environment(
            &format!("{},127.0.0.1:{}", first_redis.url, second_redis.port),
            &[],
        )
        .await;
        let store = env.connect_store().await;
        commit_to_shard(&*store, 0).await.unwrap();
        first_redis.kill().await;
        send_command(&second_redis, "replicaof no one").await;
        assert_eq!(env.run_cli(&RUN_ADD_FIVE).await.expect_success(), "6");

        send_command(&second_redis, "config set appendfsync everysec").await;
        wait_until_writes_are_rejected(&*store, "appendfsync everysec").await;
        first_redis.start().await;
        attach_replica(&first_redis, &second_redis.url).await;
        wait_until_writable(&*store).await;
        send_command(&second_redis, "config set appendfsync always").await;
        first_redis.kill().await;
        wait_until_writes_are_rejected(&*store, RESET_HINT).await;
    })
    .await;
}

#[tokio::test]
async fn replica_is_not_awaited_during_its_initial_sync() {
    run_with_timeout(async {
        // The replica loads each key for a second, while the primary already lists it as online.
        let slow_load = "--key-load-delay 1000000 --loading-process-events-interval-bytes 1024";
        let (primary, replica) = tokio::join!(start_redis(""), start_redis(slow_load));
        send_command(&primary, "eval for\ti=1,100\tdo\tredis.call('set',i,i)\tend 0").await;
        let env = create_environment(&primary.url, &[]).await;
        let _worker = env.start_worker(&[]).await;
        send_command(&replica, &format!("replicaof 127.0.0.1 {}", primary.port)).await;
        wait_for_reply(&primary, "info replication", "state=online").await;
        sleep(INSPECTION_DELAY).await;

        assert_eq!(env.client.call(ADD_FIVE, 1).await.unwrap(), 6);
        env.run_cli(&START_ADD_FIVE).await.parse_run_id();
        assert!(send_command(&primary, "info replication").await.contains("offset=0,"));
    })
    .await;
}

#[tokio::test]
async fn outcome_is_not_reported_until_it_is_replicated() {
    run_with_timeout(async {
        let (primary, replica) = tokio::join!(start_redis(""), start_redis(""));
        let proxy = Proxy::start(&primary.url).await;
        attach_replica(&replica, &proxy.url).await;
        let env = create_environment(&primary.url, &[]).await;
        let _worker = env.start_worker(&[]).await;
        wait_for_reply(&primary, "keys *:replication", "replication").await;
        sleep(INSPECTION_DELAY).await;
        let steps = vec![record_event("started"), wait_for_barrier("end"), record_event("ended")];
        let id = env.client.start(SCRIPTED_ACTIVITY, steps).await.unwrap();
        let mut wait = Box::pin(env.client.wait(id).into_future());
        tokio::select! {
            _ = &mut wait => panic!("the run ended before its barrier was released"),
            () = async {
                env.wait_for_event_count("started", 1).await;
                // The primary still lists the replica as online, so it applies the run's last
                // commit.
                proxy.blackhole_traffic().await;
                env.release_barrier("end");
                env.wait_for_event_count("ended", 1).await;
            } => {}
        }
        let new_wait = env.client.wait(id).into_future();
        let (old_result, new_result) = tokio::join!(
            timeout(Duration::from_secs(2), &mut wait),
            timeout(Duration::from_secs(2), new_wait)
        );
        assert!(old_result.is_err());
        assert!(new_result.is_err());

        proxy.resume_forwarding().await;
        send_command(&replica, "client kill type master").await;
        assert_eq!(wait.await.unwrap().status(), Status::Succeeded);
        assert_eq!(env.read_events(), ["started", "ended"]);
    })
    .await;
}

#[tokio::test]
async fn no_worker_is_reaped_for_a_lease_that_expired_while_the_replica_was_down() {
    run_with_timeout(async {
        let (primary, mut replica) = start_replicated_pair("").await;
        let env = create_environment(&primary.url, &[("lease", SHORT_LEASE)]).await;
        let store = env.connect_store().await;
        let _coordinator = env.spawn_cli(&["coordinator"]);
        let worker = env.start_worker(&["--no-coordinator"]).await;
        replica.kill().await;
        // A dead worker cannot race with the coordinator once writes resume.
        drop(worker);
        sleep(Duration::from_secs(4)).await;
        replica.start().await;
        attach_replica(&replica, &primary.url).await;
        wait_until_writable(&*store).await;

        let resumed_at = Instant::now();
        wait_until("the worker is reaped", async || {
            env.read_process_log().contains("lease has expired; reclaiming")
        })
        .await;
        assert!(resumed_at.elapsed() > Duration::from_millis(1_500), "{:?}", resumed_at.elapsed());
    })
    .await;
}

#[tokio::test]
async fn explicit_replica_count_requires_that_many_replicas() {
    run_with_timeout(async {
        let (primary, _replica) = start_replicated_pair("").await;
        let mut env = create_cli_environment(&primary.url).await;
        assert_doctor_reports(&env, 0, "ok", "waits for 1 of the replicas").await;
        env.set_variable("RUNTREE_REDIS_REPLICAS", "2");
        assert_doctor_reports(&env, 2, "fault", "redis_replicas is 2").await;
        env.set_variable("RUNTREE_REDIS_REPLICAS", "0");
        assert_doctor_reports(&env, 0, "warning", "a failover can lose runs").await;
    })
    .await;
}

#[tokio::test]
async fn each_cluster_primary_tracks_its_own_replicas() {
    run_with_timeout(async {
        let bus_ports = [(); 3].map(|()| find_free_port());
        let start_node = async |bus_port| {
            start_redis(&format!("--cluster-enabled yes --cluster-port {bus_port}")).await
        };
        let (unreplicated_primary, mut primary, mut replica) = tokio::join!(
            start_node(bus_ports[0]),
            start_node(bus_ports[1]),
            start_node(bus_ports[2])
        );
        send_command(&unreplicated_primary, "cluster addslotsrange 0 8191").await;
        send_command(&primary, "cluster addslotsrange 8192 16383").await;
        let meet_command = format!("cluster meet 127.0.0.1 {} {}", primary.port, bus_ports[1]);
        send_command(&unreplicated_primary, &meet_command).await;
        send_command(&replica, &meet_command).await;
        let primary_id = send_command(&primary, "cluster myid").await;
        wait_for_reply(&replica, &format!("cluster replicate {primary_id}"), "OK").await;
        wait_for_reply(&replica, "info replication", "master_link_status:up").await;
        for node in [&unreplicated_primary, &primary, &replica] {
            wait_for_reply(node, "cluster info", "cluster_state:ok").await;
            wait_for_reply(node, "cluster info", "cluster_known_nodes:3").await;
        }
        let env = create_environment(&unreplicated_primary.url, &[]).await;
        let worker = env.start_worker(&[]).await;
        let requests =
            (0..40).map(|index| env.client.start(ADD_FIVE, index).key(index.to_string()));
        let ids = try_join_all(requests.map(IntoFuture::into_future)).await.unwrap();
        let outcomes = env.client.wait_all(ids).await.unwrap();
        assert!(outcomes.into_iter().eq((5..45).map(runtree::Outcome::Succeeded)));
        wait_for_reply(&replica, "keys *:replication", "replication").await;
        drop(worker);

        replica.kill().await;
        primary.kill().await;
        primary.start().await;
        wait_for_reply(&primary, "cluster info", "cluster_state:ok").await;
        let store = env.connect_store().await;
        for shard in 0..SHARD_COUNT {
            let slot =
                send_command(&unreplicated_primary, &format!("cluster keyslot {{{shard}}}")).await;
            let result = commit_to_shard(&*store, shard).await;
            let is_rejected = result.is_err_and(|error| error.to_string().contains(RESET_HINT));
            assert_eq!(is_rejected, slot.parse::<u16>().unwrap() >= 8192, "shard {shard}");
        }

        replica.start().await;
        wait_until_writable(&*store).await;
        primary.kill().await;
        send_command(&replica, "cluster failover takeover").await;
        wait_until_writable(&*store).await;
        try_join_all((0..SHARD_COUNT).map(|shard| commit_to_shard(&*store, shard))).await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn writes_are_rejected_while_two_listed_hosts_are_primaries() {
    run_with_timeout(async {
        let (first_redis, mut second_redis) = tokio::join!(start_redis(""), start_redis(""));
        second_redis.kill().await;
        let env = create_environment(
            &format!("{},127.0.0.1:{}", first_redis.url, second_redis.port),
            &[],
        )
        .await;
        let store = env.connect_store().await;
        commit_to_shard(&*store, 0).await.unwrap();

        second_redis.start().await;
        wait_until_writes_are_rejected(&*store, "2 primaries").await;
        // Each process connects to a random one of the hosts.
        for cli_output in join_all([(); 4].map(|()| env.run_cli(&START_ADD_FIVE))).await {
            cli_output.expect_failure(3, "2 primaries");
        }
        assert_doctor_reports(&env, 2, "fault", "2 primaries").await;
        assert_eq!(send_command(&second_redis, "dbsize").await, "0");
        assert!(env.list_runs().await.is_empty());

        attach_replica(&second_redis, &first_redis.url).await;
        wait_until_writable(&*store).await;
    })
    .await;
}

#[tokio::test]
async fn alias_and_unresponsive_host_do_not_block_or_delay_writes() {
    run_with_timeout(async {
        let primary = start_redis("").await;
        let alias = Proxy::start(&primary.url).await;
        let unresponsive_server = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let alias_host = alias.url.trim_start_matches("redis://");
        let url =
            format!("{},{alias_host},{}", primary.url, unresponsive_server.local_addr().unwrap());
        let env = create_environment(&url, &[]).await;
        let started_at = Instant::now();
        let store = env.connect_store().await;
        for _ in 0..2 {
            commit_to_shard(&*store, 0).await.unwrap();
            sleep(INSPECTION_DELAY).await;
        }
        // One connection timeout alone is 4 s.
        assert!(started_at.elapsed() < INSPECTION_DELAY * 2 + Duration::from_secs(3));
    })
    .await;
}

#[tokio::test]
async fn delayed_fsync_is_rejected_unless_a_replica_is_awaited() {
    run_with_timeout(async {
        for setting in ["appendfsync everysec", "appendfsync no", "no-appendfsync-on-rewrite yes"] {
            let redis = start_redis(&format!("--{setting}")).await;
            let mut env = create_cli_environment(&redis.url).await;
            env.run_cli(&["worker"]).await.expect_failure(2, setting);
            assert_doctor_reports(&env, 2, "fault", setting).await;
            env.set_variable("RUNTREE_ALLOW_DATA_LOSS", "true");
            assert_doctor_reports(&env, 0, "warning", setting).await;
        }
        let (primary, _replica) = start_replicated_pair("--appendfsync everysec").await;
        let mut env = create_cli_environment(&primary.url).await;
        assert_eq!(env.run_cli(&RUN_ADD_FIVE).await.expect_success(), "6");
        env.set_variable("RUNTREE_REDIS_REPLICAS", "0");
        env.run_cli(&RUN_ADD_FIVE).await.expect_failure(2, "appendfsync everysec");
    })
    .await;
}

#[tokio::test]
async fn worker_retains_its_result_while_redis_is_not_durable() {
    run_with_timeout(async {
        let redis = start_redis("").await;
        let env = create_environment(&redis.url, &[]).await;
        let _worker = env.start_worker(&[]).await;
        let steps = vec![record_event("started"), wait_for_barrier("end"), record_event("ended")];
        let id = env.client.start(SCRIPTED_ACTIVITY, steps).await.unwrap();
        env.wait_for_event_count("started", 1).await;
        send_command(&redis, "config set appendfsync everysec").await;
        sleep(INSPECTION_DELAY).await;
        env.release_barrier("end");
        env.wait_for_event_count("ended", 1).await;
        sleep(Duration::from_secs(1)).await;
        assert_eq!(env.get_run(id).await.status, Status::Running);

        send_command(&redis, "config set appendfsync always").await;
        assert_eq!(env.wait_for_run(id).await.status, Status::Succeeded);
        assert_eq!(env.read_events(), ["started", "ended"]);
    })
    .await;
}

#[tokio::test]
async fn without_config_get_commits_wait_for_waitaof_or_doctor_warns() {
    run_with_timeout(async {
        let redis = start_redis("--appendfsync everysec").await;
        let has_waitaof = send_command(&redis, "command info waitaof").await.contains("waitaof");
        send_command(&redis, "acl setuser default -config").await;
        let env = create_environment(&redis.url, &[]).await;
        if !has_waitaof {
            return assert_doctor_reports(&env, 0, "warning", "cannot be verified").await;
        }
        assert_doctor_reports(&env, 0, "ok", "WAITAOF").await;
        let store = env.connect_store().await;
        // Each round waits for the next fsync, which all shards share.
        let started_at = Instant::now();
        for _ in 0..3 {
            try_join_all((0..SHARD_COUNT).map(|shard| commit_to_shard(&*store, shard)))
                .await
                .unwrap();
        }
        assert!(started_at.elapsed() > Duration::from_secs(1));

        send_command(&redis, "acl setuser default -waitaof").await;
        env.run_cli(&["worker"]).await.expect_failure(2, "+config|get");
    })
    .await;
}

#[tokio::test]
async fn volatile_eviction_policy_is_accepted() {
    run_with_timeout(async {
        let redis = start_redis("--maxmemory-policy volatile-lru").await;
        assert_eq!(
            create_cli_environment(&redis.url).await.run_cli(&RUN_ADD_FIVE).await.expect_success(),
            "6"
        );
    })
    .await;
}

#[tokio::test]
async fn explicit_replica_count_allows_appendonly_no_but_not_eviction() {
    run_with_timeout(async {
        let (primary, _replica) = start_replicated_pair("--appendonly no").await;
        let mut env = create_cli_environment(&primary.url).await;
        env.run_cli(&RUN_ADD_FIVE).await.expect_failure(2, "redis_replicas = 1");
        env.set_variable("RUNTREE_REDIS_REPLICAS", "1");
        assert_eq!(env.run_cli(&RUN_ADD_FIVE).await.expect_success(), "6");
        assert_doctor_reports(&env, 0, "warning", "no append-only file").await;
        send_command(&primary, "config set maxmemory-policy allkeys-lru").await;
        env.run_cli(&RUN_ADD_FIVE).await.expect_failure(2, "allkeys-lru");
    })
    .await;
}

/// Mocks Redis 6 for one connection: `INFO` takes at most one section, and every other command
/// fails.
async fn serve_redis_6(listener: &TcpListener) {
    const INFO: &str = "redis_version:6.2.14\r\nrole:master\r\n";
    let (reader, mut writer) = listener.accept().await.unwrap().0.into_split();
    let mut lines = BufReader::new(reader).lines();
    while let Ok(Some(header)) = lines.next_line().await {
        let mut arguments = Vec::new();
        for _ in 0..header[1..].parse().unwrap() {
            lines.next_line().await.unwrap();
            arguments.push(lines.next_line().await.unwrap().unwrap());
        }
        let reply = match &*arguments[0] {
            "INFO" if arguments.len() <= 2 => format!("${}\r\n{INFO}\r\n", INFO.len()),
            _ => "-ERR syntax error\r\n".into(),
        };
        writer.write_all(reply.as_bytes()).await.unwrap();
    }
}

#[tokio::test]
async fn unsupported_redis_version_is_named_in_the_error() {
    run_with_timeout(async {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let env =
            create_cli_environment(&format!("redis://{}", listener.local_addr().unwrap())).await;
        let (cli_output, ()) = tokio::join!(env.run_cli(&["list"]), serve_redis_6(&listener));
        cli_output.expect_failure(2, "is version 6.2.14; runtree needs 7.0 or later");
    })
    .await;
}
