//! RabbitMQ and Redis servers: the shared ones that `tests/run` starts, and dedicated ones that a
//! test can configure and kill.

use std::{
    io::Write,
    net::TcpListener,
    os::unix::fs::OpenOptionsExt,
    path::Path,
    process::{Command, Stdio},
    sync::{
        LazyLock,
        atomic::{AtomicU16, Ordering::Relaxed},
    },
};

use tempfile::TempDir;
use tokio::net::TcpStream;

use crate::{
    process::{Process, run_program},
    timeout::wait_until,
};

fn get_test_variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| {
        panic!("{name} is not set; tests/run starts the shared servers and sets it")
    })
}

pub fn get_shared_redis_url() -> String {
    get_test_variable("TEST_REDIS_URL")
}

pub fn get_shared_amqp_url() -> String {
    get_test_variable("TEST_AMQP_URL")
}

/// Runs `rabbitmqctl` on the shared RabbitMQ, and returns its stdout.
pub async fn run_rabbitmqctl(arguments: &[&str]) -> String {
    run_program(get_test_variable("TEST_RABBITMQCTL"), arguments).await
}

/// Returns an unused port below the ephemeral range, so that it stays free while its server is
/// down.
pub fn find_free_port() -> u16 {
    static NEXT_OFFSET: AtomicU16 = AtomicU16::new(0);
    // The process id separates the ranges of test binaries that run concurrently.
    let base_port = 10_000 + (std::process::id() % 100) as u16 * 100;
    loop {
        let port = base_port + NEXT_OFFSET.fetch_add(1, Relaxed);
        if TcpListener::bind(("127.0.0.1", port)).is_ok() {
            return port;
        }
    }
}

/// A server that is dedicated to one test. Dropping it kills the server and deletes its data.
pub struct Server {
    pub url: String,
    pub port: u16,
    process: Option<Process>,
    /// The first argument of `tests/server`: `redis`, `sentinel`, `rabbitmq` or `epmd`.
    kind: &'static str,
    /// The arguments of `tests/server` that follow the port.
    arguments: Vec<String>,
    directory: TempDir,
}

impl Server {
    /// Passes `arguments` to `redis-server`.
    pub async fn start_redis(arguments: &[&str]) -> Self {
        Self::start_new("redis", find_free_port(), arguments).await
    }

    /// Starts a Sentinel that monitors `primary` under the name `jobs`. `config_lines` are appended
    /// to its configuration file.
    pub async fn start_sentinel(primary: &Self, config_lines: &[&str]) -> Self {
        let primary_port = primary.port.to_string();
        let arguments = [&[primary_port.as_str()], config_lines].concat();
        Self::start_new("sentinel", find_free_port(), &arguments).await
    }

    /// `config_lines` are appended to the configuration file.
    pub async fn start_rabbitmq(config_lines: &[&str]) -> Self {
        Self::start_rabbitmq_node(find_free_port(), find_free_port(), config_lines).await
    }

    /// Starts a cluster of three nodes. Returns their shared Erlang port mapper (epmd), and the
    /// nodes.
    pub async fn start_rabbitmq_cluster() -> (Self, Vec<Self>) {
        let epmd = Self::start_new("epmd", find_free_port(), &[]).await;
        let mut nodes = Vec::<Self>::new();
        for _ in 0..3 {
            let node = Self::start_rabbitmq_node(find_free_port(), epmd.port, &[]).await;
            if let Some(first_node) = nodes.first() {
                let first_node_name = format!("test{}@localhost", first_node.port);
                node.run_rabbitmqctl(&["stop_app"]).await;
                node.run_rabbitmqctl(&["join_cluster", &first_node_name]).await;
                node.run_rabbitmqctl(&["start_app"]).await;
            }
            nodes.push(node);
        }
        (epmd, nodes)
    }

    async fn start_rabbitmq_node(port: u16, epmd_port: u16, config_lines: &[&str]) -> Self {
        let epmd_port = epmd_port.to_string();
        let distribution_port = find_free_port().to_string();
        let arguments = [&[epmd_port.as_str(), &distribution_port], config_lines].concat();
        Self::start_new("rabbitmq", port, &arguments).await
    }

    async fn start_new(kind: &'static str, port: u16, arguments: &[&str]) -> Self {
        let scheme = if kind == "rabbitmq" { "amqp" } else { "redis" };
        let url = format!("{scheme}://127.0.0.1:{port}");
        let arguments = arguments.iter().map(ToString::to_string).collect();
        let directory = TempDir::new().unwrap();
        write_erlang_cookie(directory.path());
        let mut server = Self { url, port, process: None, kind, arguments, directory };
        server.start().await;
        server
    }

    /// Runs `rabbitmqctl` on this node, and returns its stdout.
    pub async fn run_rabbitmqctl(&self, arguments: &[&str]) -> String {
        run_program(self.directory.path().join("rabbitmqctl"), arguments).await
    }

    /// Starts the server process, and waits until it accepts connections.
    pub async fn start(&mut self) {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/server"));
        command
            .arg(self.kind)
            .arg(self.directory.path())
            .arg(self.port.to_string())
            .args(&self.arguments)
            .stdin(Stdio::null())
            .stdout(Stdio::null());
        let process = self.process.insert(Process::spawn(&mut command));
        wait_until("the server accepts connections", async || {
            assert!(!process.has_exited(), "{} exited during startup", self.kind);
            TcpStream::connect(("127.0.0.1", self.port)).await.is_ok()
        })
        .await;
    }

    /// Sends SIGKILL, and waits until the port is closed.
    pub async fn kill(&mut self) {
        self.process = None;
        wait_until("the server's port is closed", async || {
            TcpStream::connect(("127.0.0.1", self.port)).await.is_err()
        })
        .await;
    }

    /// Deletes the data directory of a stopped RabbitMQ.
    pub fn delete_data(&self) {
        std::fs::remove_dir_all(self.directory.path().join("data")).unwrap();
    }
}

/// Gives every server of this process the same cookie, so that RabbitMQ nodes can form a cluster.
fn write_erlang_cookie(directory: &Path) {
    static COOKIE: LazyLock<u128> = LazyLock::new(|| fastrand::u128(..));
    let mut file = std::fs::File::options()
        .create_new(true)
        .write(true)
        .mode(0o400)
        .open(directory.join(".erlang.cookie"))
        .unwrap();
    write!(file, "{}", *COOKIE).unwrap();
}
