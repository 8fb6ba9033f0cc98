//! Child processes of a test, and their output.

use std::{
    ffi::OsStr,
    os::unix::process::CommandExt,
    process::{Child, Command, ExitStatus, Output},
};

use runtree::RunId;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::timeout::wait_until;

/// A child process in its own process group. Dropping it sends SIGKILL to the group.
pub struct Process(Child);

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        Self(command.process_group(0).spawn().unwrap())
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }

    pub fn send_signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    pub fn has_exited(&mut self) -> bool {
        self.0.try_wait().unwrap().is_some()
    }

    pub async fn wait_for_exit(&mut self) -> ExitStatus {
        wait_until("the process exits", async || self.has_exited()).await;
        self.0.wait().unwrap()
    }

    /// Reads a numeric field of `/proc/PID/status`, such as `VmRSS` in KiB.
    pub fn read_status_field(&self, field: &str) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse().unwrap()
    }

    /// Reads the CPU time that the process has used, in clock ticks.
    pub fn read_cpu_ticks(&self) -> u64 {
        let fields = read_stat_fields(self.id()).unwrap();
        let user_ticks: u64 = fields[11].parse().unwrap();
        let system_ticks: u64 = fields[12].parse().unwrap();
        user_ticks + system_ticks
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if !self.has_exited() {
            let _ = kill_process_group(Pid::from_child(&self.0), Signal::KILL);
            let _ = self.0.wait();
        }
    }
}

/// Reads the fields of `/proc/PID/stat` that follow the program name. The first is the state.
fn read_stat_fields(pid: u32) -> Option<Vec<String>> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let (_, fields) = stat.rsplit_once(") ")?;
    Some(fields.split(' ').map(Into::into).collect())
}

/// Returns whether the process exists and is not a zombie.
pub fn is_process_alive(pid: u32) -> bool {
    read_stat_fields(pid).is_some_and(|fields| fields[0] != "Z")
}

/// Runs `program`, asserts that it succeeds, and returns its stdout.
pub async fn run_program(program: impl AsRef<OsStr>, arguments: &[&str]) -> String {
    let output = tokio::process::Command::new(program).args(arguments).output().await.unwrap();
    CommandOutput::from(output).expect_success()
}

/// The exit code and output of a command that has exited.
#[derive(Debug)]
pub struct CommandOutput {
    /// `None` if a signal killed the command.
    pub exit_code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for CommandOutput {
    fn from(output: Output) -> Self {
        Self {
            exit_code: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }
}

impl CommandOutput {
    /// Asserts exit code 0, and returns stdout without trailing whitespace.
    #[track_caller]
    pub fn expect_success(self) -> String {
        assert_eq!(self.exit_code, Some(0), "{self:?}");
        self.stdout.trim_end().into()
    }

    /// Asserts exit code 0, and parses stdout as a run id.
    #[track_caller]
    pub fn parse_run_id(self) -> RunId {
        self.expect_success().parse().unwrap()
    }

    /// Asserts exit code 0, and parses stdout as JSON.
    #[track_caller]
    pub fn parse_json(self) -> serde_json::Value {
        serde_json::from_str(&self.expect_success()).unwrap()
    }

    /// Asserts the exit code, that stderr contains `expected_message`, and that stdout is empty.
    #[track_caller]
    pub fn expect_failure(self, expected_code: i32, expected_message: &str) -> Self {
        assert_eq!(self.exit_code, Some(expected_code), "expected {expected_message:?}: {self:?}");
        assert!(self.stderr.contains(expected_message), "expected {expected_message:?}: {self:?}");
        assert!(self.stdout.is_empty(), "expected an empty stdout: {self:?}");
        self
    }
}
