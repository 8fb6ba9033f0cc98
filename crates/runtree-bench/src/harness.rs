//! Shared infrastructure: access to Redis, worker processes, polling and result checks.

use std::{env, fmt::Debug, process::Stdio, time::Duration};

use redis::aio::MultiplexedConnection;
use runtree::Result;
use tokio::process::{Child, Command};

/// The environment variable that makes this binary run as the named system's worker.
pub const ROLE_VARIABLE: &str = "BENCH_ROLE";
/// Short, because the end of a wait is often the end of a measurement.
const POLL_INTERVAL: Duration = Duration::from_millis(2);
const WAIT_TIMEOUT: Duration = Duration::from_mins(5);
/// Linux's `USER_HZ`, the unit of the times in `/proc/PID/stat`.
const CLOCK_TICKS_PER_SECOND: f64 = 100.0;

pub fn read_env_variable(name: &str) -> Result<String> {
    Ok(env::var(name).map_err(|_| format!("{name} is not set; run this through tests/bench"))?)
}

pub fn get_redis_url() -> Result<String> {
    read_env_variable("TEST_REDIS_URL")
}

pub async fn connect_redis() -> Result<MultiplexedConnection> {
    let config = redis::AsyncConnectionConfig::new().set_response_timeout(None);
    let client = redis::Client::open(get_redis_url()?)?;
    Ok(client.get_multiplexed_async_connection_with_config(&config).await?)
}

/// Reads one field of the reply to `INFO`.
pub async fn read_redis_info<T: redis::FromRedisValue>(field: &str) -> Result<T> {
    let info: redis::InfoDict = redis::cmd("INFO").query_async(&mut connect_redis().await?).await?;
    Ok(info.get(field).ok_or_else(|| format!("Redis INFO has no field {field}"))?)
}

/// Empties Redis and rewrites its append-only file, so that a pass cannot slow down the next.
pub async fn reset_redis() -> Result {
    let mut redis = connect_redis().await?;
    let is_rewrite_finished =
        async || Ok(read_redis_info::<u8>("aof_rewrite_in_progress").await? == 0);
    redis::cmd("FLUSHALL").exec_async(&mut redis).await?;
    wait_until(is_rewrite_finished).await?;
    redis::cmd("BGREWRITEAOF").exec_async(&mut redis).await?;
    wait_until(is_rewrite_finished).await
}

/// Polls `condition` until it returns true or an error, or until `WAIT_TIMEOUT` elapses.
pub async fn wait_until(mut condition: impl AsyncFnMut() -> Result<bool>) -> Result {
    let polling = async {
        while !condition().await? {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(())
    };
    tokio::time::timeout(WAIT_TIMEOUT, polling)
        .await
        .map_err(|_| format!("the awaited condition was not met within {WAIT_TIMEOUT:?}"))?
}

/// Builds a command that runs this binary in `role`. The process is killed when it is dropped.
pub fn build_command(role: &str) -> Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command
        .env(ROLE_VARIABLE, role)
        .env("RUST_LOG", "info,runtree_cli=warn,runtree_subprocess=warn")
        .stdin(Stdio::null())
        .kill_on_drop(true);
    Ok(command)
}

/// Reads a memory `field` of `/proc/PID/status`, such as `VmRSS`.
pub fn read_memory_bytes(process: &Child, field: &str) -> Result<f64> {
    let process_id = process.id().ok_or("the process has exited")?;
    let path = format!("/proc/{process_id}/status");
    let status = std::fs::read_to_string(&path)?;
    let kibibytes = status
        .lines()
        .find_map(|line| line.strip_prefix(field))
        .and_then(|value| value.split_whitespace().nth(1))
        .ok_or_else(|| format!("{path} has no value for {field}"))?;
    Ok(kibibytes.parse::<f64>()? * 1024.0)
}

/// Reads the user and system CPU time that a process has used.
pub fn read_cpu_seconds(process_id: u32) -> Result<f64> {
    let path = format!("/proc/{process_id}/stat");
    let stat = std::fs::read_to_string(&path)?;
    // The command name is in parentheses and may contain spaces. `utime` is 12th after it.
    let (_, fields) = stat.rsplit_once(") ").ok_or_else(|| format!("{path} is malformed"))?;
    let mut tick_count = 0.0;
    for field in fields.split(' ').skip(11).take(2) {
        tick_count += field.parse::<f64>()?;
    }
    Ok(tick_count / CLOCK_TICKS_PER_SECOND)
}

/// Returns an error with `message` unless `condition` holds.
pub fn check_condition(condition: bool, message: &str) -> Result {
    if condition { Ok(()) } else { Err(message.into()) }
}

pub fn check_equal<T: PartialEq + Debug>(subject: &str, actual: T, expected: T) -> Result {
    if actual != expected {
        return Err(format!("expected {subject} to be {expected:?}, got {actual:?}").into());
    }
    Ok(())
}

/// Returns the upper median of `samples`, which must not be empty.
pub fn compute_median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
