//! Kills and suspends runtree processes, kills servers, and closes and blackholes connections.

use std::time::Duration;

use runtree_tests::{Process, Proxy, Server, TestEnvironment};
use rustix::process::Signal;
use tokio::time::sleep;

use crate::{create_environment, load_generator::LoadGenerator, lock_machine};

const WORKER_ARGUMENTS: &[&str] = &["worker", "--no-coordinator"];
const COORDINATOR_ARGUMENTS: &[&str] = &["coordinator", "--listen", "127.0.0.1:0"];
/// The command line of each process.
const PROCESS_ARGUMENTS: [&[&str]; 4] =
    [WORKER_ARGUMENTS, COORDINATOR_ARGUMENTS, WORKER_ARGUMENTS, COORDINATOR_ARGUMENTS];

struct ProxiedServer {
    server: Server,
    proxy: Proxy,
}

impl ProxiedServer {
    async fn new(server: Server) -> Self {
        let proxy = Proxy::start(&server.url).await;
        Self { server, proxy }
    }
}

#[derive(Clone, Copy)]
enum ServerFault {
    Kill,
    CloseConnections,
    BlackholeTraffic,
}

const SERVER_FAULTS: [ServerFault; 3] =
    [ServerFault::Kill, ServerFault::CloseConnections, ServerFault::BlackholeTraffic];

/// Sleeps for a random time of up to 1.5 leases, so that only some faults expire a lease.
async fn sleep_for_fault_duration(rng: &mut fastrand::Rng) {
    sleep(Duration::from_millis(rng.u64(100..4_500))).await;
}

/// Targets the processes round-robin, with SIGKILL in even rounds and SIGSTOP in odd rounds.
async fn inject_process_faults(
    env: &TestEnvironment,
    processes: &mut [Process],
    fault_count: usize,
) {
    let mut rng = fastrand::Rng::with_seed(1);
    for fault_index in 0..fault_count {
        sleep(Duration::from_millis(rng.u64(300..1_500))).await;
        let process_index = fault_index % PROCESS_ARGUMENTS.len();
        let round = fault_index / PROCESS_ARGUMENTS.len();
        if round.is_multiple_of(2) {
            // The assignment drops the old process, which kills it.
            processes[process_index] = env.spawn_cli(PROCESS_ARGUMENTS[process_index]);
        } else {
            processes[process_index].send_signal(Signal::STOP);
            sleep_for_fault_duration(&mut rng).await;
            processes[process_index].send_signal(Signal::CONT);
        }
        // A process that starts during a long outage exits with code 3. Restart it, as a
        // supervisor would.
        for (process, arguments) in processes.iter_mut().zip(PROCESS_ARGUMENTS) {
            if process.has_exited() {
                let log = env.read_process_log();
                let errors: Vec<_> = log.lines().filter(|line| line.starts_with("error")).collect();
                assert_eq!(process.wait_for_exit().await.code(), Some(3), "{errors:?}");
                *process = env.spawn_cli(arguments);
            }
        }
    }
}

/// Alternates between the servers, and applies each kind of fault to both before the next kind.
async fn inject_server_faults(
    load: &LoadGenerator<'_>,
    servers: &mut [ProxiedServer; 2],
    fault_count: usize,
) {
    let mut rng = fastrand::Rng::with_seed(2);
    for fault_index in 0..fault_count {
        load.wait_for_progress().await;
        let ProxiedServer { server, proxy } = &mut servers[fault_index % 2];
        let fault = SERVER_FAULTS[fault_index / 2 % SERVER_FAULTS.len()];
        match fault {
            ServerFault::Kill => server.kill().await,
            ServerFault::CloseConnections => proxy.close_connections().await,
            ServerFault::BlackholeTraffic => proxy.blackhole_traffic().await,
        }
        sleep_for_fault_duration(&mut rng).await;
        match fault {
            ServerFault::Kill => server.start().await,
            ServerFault::CloseConnections | ServerFault::BlackholeTraffic => {
                proxy.resume_forwarding().await;
            }
        }
    }
}

async fn check_server_backend(
    min_tree_count: usize,
    process_fault_count: usize,
    server_fault_count: usize,
) {
    let _machine_guard = lock_machine().await;
    let redis = ProxiedServer::new(Server::start_redis(&[]).await).await;
    let rabbitmq = ProxiedServer::new(Server::start_rabbitmq(&[]).await).await;
    let mut servers = [redis, rabbitmq];
    let proxy_urls = servers.each_ref().map(|server| server.proxy.url.as_str());
    let env = create_environment(Some(proxy_urls), &[]).await;
    let load = LoadGenerator::new(&env);
    let mut processes = PROCESS_ARGUMENTS.map(|arguments| env.spawn_cli(arguments));
    let faults = async {
        tokio::join!(
            inject_process_faults(&env, &mut processes, process_fault_count),
            inject_server_faults(&load, &mut servers, server_fault_count)
        );
    };
    let report = load.run_with_faults(min_tree_count, faults).await;
    println!("{} faults: {report}", process_fault_count + server_fault_count);
    report.assert_no_violations();
    assert!(report.run_count >= 4 * min_tree_count);
}

async fn check_embedded_backend(min_tree_count: usize, fault_count: usize) {
    let _machine_guard = lock_machine().await;
    let env = create_environment(None, &[]).await;
    let mut processes = PROCESS_ARGUMENTS.map(|arguments| env.spawn_cli(arguments));
    let faults = inject_process_faults(&env, &mut processes, fault_count);
    let report = LoadGenerator::new(&env).run_with_faults(min_tree_count, faults).await;
    println!("{fault_count} faults: {report}");
    report.assert_no_violations();
    assert!(report.run_count >= 4 * min_tree_count);
}

#[tokio::test(flavor = "multi_thread")]
async fn invariants_hold_after_each_kind_of_fault_on_servers() {
    check_server_backend(2_500, 8, 6).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn invariants_hold_after_each_kind_of_fault_on_the_embedded_backend() {
    check_embedded_backend(2_500, 8).await;
}

mod long {
    use std::{process::Command, sync::atomic::Ordering::Relaxed};

    use runtree_tests::wait_until;

    use super::*;

    #[tokio::test(flavor = "multi_thread")]
    async fn invariants_hold_for_200_000_runs_and_126_faults_on_servers() {
        check_server_backend(50_000, 96, 30).await;
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn invariants_hold_for_200_000_runs_and_100_faults_on_the_embedded_backend() {
        check_embedded_backend(50_000, 100).await;
    }

    /// A temporary directory that is unmounted on drop.
    struct MountPoint(tempfile::TempDir);

    impl Drop for MountPoint {
        fn drop(&mut self) {
            let _ = Command::new("umount").arg("--lazy").arg(self.0.path()).status();
        }
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn full_disk_rejects_new_roots_and_loses_no_run() {
        let _machine_guard = lock_machine().await;
        let mount_point = MountPoint(tempfile::tempdir().unwrap());
        let data_directory = mount_point.0.path().to_str().unwrap();
        let filler_path = mount_point.0.path().join("filler");
        let mount_arguments = ["-t", "tmpfs", "-o", "size=96m", "tmpfs", data_directory];
        assert!(Command::new("mount").args(mount_arguments).status().unwrap().success());
        let env = create_environment(None, &[("data", data_directory)]).await;
        let load = LoadGenerator::new(&env);
        let mut workers = env.start_workers(2, &[]).await;
        let faults = async {
            for _ in 0..3 {
                load.wait_for_progress().await;
                std::fs::write(&filler_path, vec![1; 96 << 20]).unwrap_err();
                let initial_count = load.store_full_count.load(Relaxed);
                wait_until("a new root is rejected", async || {
                    load.store_full_count.load(Relaxed) > initial_count
                })
                .await;
                sleep(Duration::from_secs(5)).await;
                workers[0] = env.spawn_cli(&["worker"]);
                sleep(Duration::from_secs(1)).await;
                std::fs::remove_file(&filler_path).unwrap();
            }
        };
        load.run_with_faults(2_000, faults).await.assert_no_violations();
        assert!(!workers[1].has_exited());
    }
}
