//! Topology changes under load: Redis Cluster, Redis Sentinel and a three-node RabbitMQ cluster.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use futures_util::future::join_all;
use runtree_tests::{
    Server, find_free_port, get_shared_amqp_url,
    mixed_workload::{Task, TaskKind},
    run_program, wait_until,
};
use tokio::time::sleep;

use crate::{
    audit::{AuditReport, Violation},
    create_environment,
    load_generator::LoadGenerator,
    lock_machine,
};

/// Makes a Redis primary start a replica's initial sync immediately.
const NO_SYNC_DELAY: [&str; 2] = ["--repl-diskless-sync-delay", "0"];

/// Splits `arguments` at spaces.
async fn run_redis_cli(arguments: &str) -> String {
    run_program("redis-cli", &Vec::from_iter(arguments.split(' '))).await
}

async fn send_command(server: &Server, command: &str) -> String {
    run_redis_cli(&format!("-p {} {command}", server.port)).await
}

async fn wait_for_reply(server: &Server, command: &str, expected: &str) {
    wait_until(&format!("the reply to `{command}` contains {expected}"), async || {
        send_command(server, command).await.contains(expected)
    })
    .await;
}

fn join_addresses(servers: &[Server], separator: &str) -> String {
    let addresses = servers.iter().map(|server| format!("127.0.0.1:{}", server.port));
    Vec::from_iter(addresses).join(separator)
}

async fn start_redis_cluster_node() -> Server {
    let bus_port = find_free_port().to_string();
    Server::start_redis(&["--cluster-enabled", "yes", "--cluster-port", &bus_port]).await
}

#[tokio::test(flavor = "multi_thread")]
async fn redis_cluster_distributes_run_trees_and_survives_resharding_under_load() {
    let _machine_guard = lock_machine().await;
    let mut nodes = join_all((0..3).map(|_| start_redis_cluster_node())).await;
    let node_addresses = join_addresses(&nodes, " ");
    run_redis_cli(&format!("--cluster create {node_addresses} --cluster-yes")).await;
    for node in &nodes {
        wait_for_reply(node, "cluster info", "cluster_state:ok").await;
    }
    let redis_url = format!("redis://{}", join_addresses(&nodes, ","));
    let env = create_environment(Some([&redis_url, &get_shared_amqp_url()]), &[]).await;
    let load = LoadGenerator::new(&env);
    let _workers = env.start_workers(2, &[]).await;
    let faults = async {
        load.wait_for_progress().await;
        let count_shards = async |node| send_command(node, "keys *:runs").await.lines().count();
        let initial_shard_counts = join_all(nodes.iter().map(count_shards)).await;
        assert!(initial_shard_counts.iter().all(|count| *count > 0), "{initial_shard_counts:?}");

        let source_id = send_command(&nodes[0], "cluster myid").await;
        let target_id = send_command(&nodes[1], "cluster myid").await;
        run_redis_cli(&format!(
            "--cluster reshard 127.0.0.1:{} --cluster-from {source_id} --cluster-to {target_id} \
             --cluster-slots 4000 --cluster-yes",
            nodes[0].port
        ))
        .await;
        assert!(count_shards(&nodes[1]).await > initial_shard_counts[1]);
        load.wait_for_progress().await;
        nodes[2].kill().await;
        nodes[2].start().await;
        load.wait_for_progress().await;
    };
    load.run_with_faults(0, faults).await.assert_no_violations();
}

/// Tolerates a failure of `redis-cli`, because Sentinel closes a server's client connections when
/// it promotes the server.
async fn is_primary(server: &Server) -> bool {
    let mut command = tokio::process::Command::new("redis-cli");
    let output = command.args(["-p", &server.port.to_string(), "role"]).output().await.unwrap();
    output.stdout.starts_with(b"master")
}

/// Kills the primary while its replicas lag by one second. `redis_replicas` is the value of that
/// setting, or `None` for its default.
async fn run_failover_with_replication_lag(redis_replicas: Option<&str>) -> AuditReport {
    let _machine_guard = lock_machine().await;
    let mut primary = Server::start_redis(&NO_SYNC_DELAY).await;
    let primary_port = primary.port.to_string();
    let arguments = [&NO_SYNC_DELAY[..], &["--replicaof", "127.0.0.1", &primary_port]].concat();
    // There are two, so that the promoted one has a replica to acknowledge its commits.
    let replicas = [Server::start_redis(&arguments).await, Server::start_redis(&arguments).await];
    let sentinels = join_all((0..3).map(|_| Server::start_sentinel(&primary, &[]))).await;
    for replica in &replicas {
        wait_for_reply(replica, "info replication", "master_link_status:up").await;
    }
    for sentinel in &sentinels {
        wait_for_reply(sentinel, "info sentinel", "slaves=2,sentinels=3").await;
    }
    let redis_url = format!("redis+sentinel://{}/jobs", join_addresses(&sentinels, ","));
    // The lease must be longer than Sentinel's failover, even on a loaded machine.
    let mut settings = vec![("lease", "30s")];
    if let Some(replica_count) = redis_replicas {
        settings.push(("redis_replicas", replica_count));
    }
    let env = create_environment(Some([&redis_url, &get_shared_amqp_url()]), &settings).await;
    let load = LoadGenerator::new(&env);
    let _workers = env.start_workers(2, &[]).await;
    let faults = async {
        load.wait_for_progress().await;
        // A wrong password stops replication by keeping the replicas from reconnecting.
        for replica in &replicas {
            send_command(replica, "config set masterauth wrong").await;
            send_command(replica, "client kill type master").await;
        }
        sleep(Duration::from_secs(1)).await;
        primary.kill().await;
        for replica in &replicas {
            let port = replica.port.to_string();
            run_program("redis-cli", &["-p", &port, "config", "set", "masterauth", ""]).await;
        }
        wait_until("a replica is promoted", async || {
            join_all(replicas.iter().map(is_primary)).await.contains(&true)
        })
        .await;
        load.wait_for_progress().await;
        // A cancellation can be lost like any other commit, and a `Hang` task then never ends.
        if redis_replicas == Some("0") {
            for run in env.list_runs().await {
                if run.input.decode::<Task>().unwrap().kind == TaskKind::Hang {
                    env.client.cancel(run.id).await.unwrap();
                }
            }
        }
    };
    let report = load.run_with_faults(0, faults).await;
    let expired_count = env.read_process_log().matches("the lease could not be kept").count();
    let setting = redis_replicas.unwrap_or("unset");
    println!(
        "a failover with redis_replicas = {setting}: {report}; {expired_count} expired leases"
    );
    report
}

// docs/guarantees.md selects the failover tests by the prefix `a_failover`.
#[tokio::test(flavor = "multi_thread")]
async fn a_failover_with_default_settings_loses_no_commit() {
    run_failover_with_replication_lag(None).await.assert_no_violations();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failover_with_redis_replicas_0_loses_the_latest_commits_and_leaves_no_run_stuck() {
    let report = run_failover_with_replication_lag(Some("0")).await;
    assert!(report.violations.contains_key(&Violation::Lost), "{report}");
    assert!(!report.violations.contains_key(&Violation::Stuck), "{report}");
}

#[tokio::test(flavor = "multi_thread")]
async fn script_flush_client_pause_and_manual_failover_duplicate_no_commit() {
    let _machine_guard = lock_machine().await;
    let servers =
        [Server::start_redis(&NO_SYNC_DELAY).await, Server::start_redis(&NO_SYNC_DELAY).await];
    send_command(&servers[1], &format!("replicaof 127.0.0.1 {}", servers[0].port)).await;
    wait_for_reply(&servers[0], "info replication", "state=online").await;
    let redis_url = format!("redis://{}", join_addresses(&servers, ","));
    let settings = [("lease", "15s")];
    let env = create_environment(Some([&redis_url, &get_shared_amqp_url()]), &settings).await;
    let load = LoadGenerator::new(&env);
    let _workers = env.start_workers(2, &[]).await;
    let faults = async {
        for _ in 0..5 {
            load.wait_for_progress().await;
            send_command(&servers[0], "script flush").await;
        }
        send_command(&servers[0], "client pause 2000").await;
        load.wait_for_progress().await;
        assert_eq!(load.unreachable_count.load(Relaxed), 0);

        for (old_primary, new_primary) in [(&servers[0], &servers[1]), (&servers[1], &servers[0])] {
            send_command(old_primary, "failover").await;
            wait_for_reply(new_primary, "info replication", "state=online").await;
            load.wait_for_progress().await;
        }
    };
    load.run_with_faults(0, faults).await.assert_no_violations();
}

mod long {
    use runtree_tests::get_shared_redis_url;

    use super::*;

    #[tokio::test(flavor = "multi_thread")]
    async fn a_failover_with_redis_replicas_1_loses_no_commit() {
        run_failover_with_replication_lag(Some("1")).await.assert_no_violations();
    }

    /// Waits until every replica of every quorum queue has caught up. A restarted node accepts
    /// connections before that, and a queue that loses another node in that interval has only one
    /// complete replica.
    async fn wait_for_queue_replicas(node: &Server) {
        /// Evaluates to `[true]` if, after one second, every replica has reached the highest Raft
        /// commit index that its queue had at the start.
        const CHECK_EXPRESSION: &str = r#"
            Rows = fun(Q) -> rabbit_quorum_queue:status(<<"/">>, element(4, amqqueue:get_name(Q))) end,
            Indexes = fun(Q) -> [proplists:get_value(<<"Commit Index">>, R) || R <- Rows(Q)] end,
            Before = [{Q, lists:max(Indexes(Q))} || Q <- rabbit_amqqueue:list_by_type(quorum)],
            timer:sleep(1000),
            Has = fun(Goal) -> fun(Index) -> is_integer(Index) andalso Index >= Goal end end,
            lists:usort([lists:all(Has(Goal), Indexes(Q)) || {Q, Goal} <- Before])."#;
        wait_until("RabbitMQ's replicas have caught up", async || {
            node.run_rabbitmqctl(&["eval", CHECK_EXPRESSION]).await.trim() == "[true]"
        })
        .await;
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn rabbitmq_cluster_survives_a_restart_of_each_node() {
        let _machine_guard = lock_machine().await;
        let (_epmd, mut nodes) = Server::start_rabbitmq_cluster().await;
        let amqp_url = format!("amqp://{}", join_addresses(&nodes, ","));
        let env = create_environment(Some([&get_shared_redis_url(), &amqp_url]), &[]).await;
        let load = LoadGenerator::new(&env);
        let _workers = env.start_workers(2, &[]).await;
        let faults = async {
            load.wait_for_progress().await;
            let arguments = ["list_queues", "--no-table-headers", "name", "members"];
            let queues = nodes[0].run_rabbitmqctl(&arguments).await;
            let root_queue = queues.lines().find(|line| line.contains("roots.mixed")).unwrap();
            assert_eq!(root_queue.matches("@localhost").count(), 3, "{root_queue}");
            for node in &mut nodes {
                wait_for_queue_replicas(node).await;
                node.kill().await;
                for _ in 0..10 {
                    load.wait_for_progress().await;
                }
                node.start().await;
                load.wait_for_progress().await;
            }
        };
        load.run_with_faults(0, faults).await.assert_no_violations();
    }
}
