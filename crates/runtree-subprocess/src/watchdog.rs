//! Kills a worker's subprocesses when the worker dies, even from SIGKILL.
//!
//! The watchdog is a separate process whose stdin is a pipe from the worker. The worker writes the
//! line `+ID` when it starts a process group and `-ID` when it has killed one. When the pipe
//! closes, the watchdog kills the remaining groups and removes the runtime directory.

use std::{
    collections::HashSet,
    io::{self, Write},
    os::unix::{fs::FileTypeExt, process::CommandExt},
    path::Path,
    process::{Child, Command, Stdio},
    sync::Arc,
};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, getpgid, kill_process, kill_process_group};

/// The subcommand with which the worker's binary is executed as the watchdog. Its one argument is
/// the runtime directory, which the binary must pass to [`run_watchdog`].
pub const SUBCOMMAND: &str = "guard";

/// The name of the symbolic link to the worker's binary in the runtime directory.
pub(crate) const BINARY_LINK_NAME: &str = "runtree";

/// The worker's handle on the watchdog process.
pub(crate) struct Watchdog {
    process: Mutex<Child>,
}

impl Watchdog {
    pub fn spawn(binary_path: &Path, runtime_directory: &Path) -> io::Result<Self> {
        let process = Command::new(binary_path)
            .arg(SUBCOMMAND)
            .arg(runtime_directory)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            // A signal sent to the worker's process group must not reach the watchdog.
            .process_group(0)
            .spawn()?;
        Ok(Self { process: Mutex::new(process) })
    }

    pub fn is_alive(&self) -> bool {
        matches!(self.process.lock().try_wait(), Ok(None))
    }

    /// Registers the process group `group_id`, until the returned handle is dropped.
    pub fn register_group(self: &Arc<Self>, group_id: u32) -> ProcessGroup {
        self.send_update('+', group_id);
        ProcessGroup { watchdog: self.clone(), group_id }
    }

    fn send_update(&self, sign: char, group_id: u32) {
        if let Some(pipe) = &mut self.process.lock().stdin {
            // If the watchdog has died, the next launch spawns another.
            let _ = pipe.write_all(format!("{sign}{group_id}\n").as_bytes());
        }
    }
}

/// A program's process group. Dropping it sends SIGKILL to the group.
pub(crate) struct ProcessGroup {
    watchdog: Arc<Watchdog>,
    group_id: u32,
}

impl ProcessGroup {
    pub fn send_sigterm(&self) {
        signal_group(self.group_id, Signal::TERM);
    }

    /// Sends `signal` to the process `process_id` if it is in this group. Returns whether it did.
    pub fn signal_member(&self, process_id: u32, signal: Signal) -> bool {
        let Some(pid) = i32::try_from(process_id).ok().and_then(Pid::from_raw) else {
            return false;
        };
        let is_this_group = |group: Pid| u32::try_from(group.as_raw_pid()) == Ok(self.group_id);
        getpgid(Some(pid)).is_ok_and(is_this_group) && kill_process(pid, signal).is_ok()
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        signal_group(self.group_id, Signal::KILL);
        self.watchdog.send_update('-', self.group_id);
    }
}

fn signal_group(group_id: u32, signal: Signal) {
    // Signalling group 1 is kill(-1), which signals every process.
    if let Ok(raw_id @ 2..) = i32::try_from(group_id)
        && let Some(leader_pid) = Pid::from_raw(raw_id)
    {
        let _ = kill_process_group(leader_pid, signal);
    }
}

/// The main function of the watchdog process. It blocks until stdin is closed.
pub fn run_watchdog(runtime_directory: &Path) -> io::Result<()> {
    let mut group_ids = HashSet::new();
    for line in io::stdin().lines().map_while(Result::ok) {
        let Some((sign, id_text)) = line.split_at_checked(1) else { continue };
        let Ok(group_id) = id_text.parse::<u32>() else { continue };
        if sign == "+" {
            group_ids.insert(group_id);
        } else if sign == "-" {
            group_ids.remove(&group_id);
        }
    }
    for group_id in group_ids {
        signal_group(group_id, Signal::KILL);
    }
    remove_runtime_directory(runtime_directory)
}

/// Removes only the entries that the launcher creates, since `path` is a command-line argument and
/// could name any directory.
fn remove_runtime_directory(path: &Path) -> io::Result<()> {
    for entry in path.read_dir()?.flatten() {
        let file_type = entry.file_type()?;
        let is_binary_link = file_type.is_symlink() && entry.file_name() == BINARY_LINK_NAME;
        if file_type.is_socket() || is_binary_link {
            std::fs::remove_file(entry.path())?;
        }
    }
    std::fs::remove_dir(path)
}
