//! The definition of an external program, and the meaning of its stderr and its exit status.

use std::{
    env,
    ffi::OsStr,
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::ExitStatus,
    time::Duration,
};

use runtree::{Error, FailureKind};
use runtree_core::limits;
use rustix::fs::{Access, access};
use serde::Deserialize;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    process::ChildStderr,
};

/// How long the pipes and the socket are read after a program has exited. A descendant that is
/// still running may keep them open indefinitely.
pub(crate) const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

/// The exit code of a failure that must not be retried: `EX_DATAERR` in sysexits.h.
pub const PERMANENT_FAILURE_EXIT_CODE: u8 = 65;

/// The error for a program that received a run from `next` and then exited with status 0.
pub(crate) const MISSING_RESULT_MESSAGE: &str =
    "the program received its run from `next`, and exited with status 0 without sending a result";

/// An external program that implements an activity.
pub struct Program {
    /// The executable and its arguments. It must not be empty.
    pub command: Vec<String>,
    /// The directory in which the program runs, and against which relative paths are resolved.
    pub working_directory: PathBuf,
    /// How stdout is converted to the run's output.
    pub output_format: OutputFormat,
    /// The timeout of each lifecycle hook, passed to the program in `RUNTREE_HOOK_SECONDS`.
    pub hook_timeout: Duration,
}

/// How a program's stdout is converted to the run's output. Empty stdout is always `null`.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OutputFormat {
    /// Stdout is one JSON value.
    #[default]
    Json,
    /// Stdout, without trailing line terminators, becomes a JSON string.
    Text,
}

/// Resolves the executable `name` as a shell in `working_directory` would. A name that contains
/// `/` is a path. Any other is looked up in `search_path`, which has the format of `PATH`.
pub fn find_executable(
    name: &str,
    working_directory: &Path,
    search_path: &OsStr,
) -> Option<PathBuf> {
    if name.contains('/') {
        let path = working_directory.join(name);
        return path.exists().then_some(path);
    }
    env::split_paths(search_path)
        .map(|directory| working_directory.join(directory).join(name))
        .find(|path| access(path, Access::EXEC_OK).is_ok() && path.is_file())
}

/// Creates the attempt's error for an unsuccessful exit `status`. `last_log_line` may be empty.
pub(crate) fn create_exit_error(status: ExitStatus, last_log_line: &str) -> Error {
    let message = if last_log_line.is_empty() {
        status.to_string()
    } else {
        format!("{last_log_line} ({status})")
    };
    let error = Error::from(message);
    if status.signal().is_some() {
        error.with_kind(FailureKind::Panic)
    } else if status.code() == Some(PERMANENT_FAILURE_EXIT_CODE.into()) {
        error.permanent()
    } else {
        error
    }
}

/// Passes each line of `stderr` to `write_line`, and stores the last non-empty one in `last_line`.
pub(crate) async fn forward_stderr(
    stderr: ChildStderr,
    last_line: &mut String,
    write_line: impl Fn(String),
) -> runtree::Result {
    let mut reader = BufReader::new(stderr);
    let mut line_bytes = Vec::new();
    loop {
        let mut line_reader = (&mut reader).take(limits::MAX_TEXT_BYTES as u64);
        if line_reader.read_until(b'\n', &mut line_bytes).await? == 0 {
            return Ok(());
        }
        let line = String::from_utf8_lossy(line_bytes.trim_ascii_end()).into_owned();
        if !line.is_empty() {
            last_line.clone_from(&line);
        }
        write_line(line);
        line_bytes.clear();
    }
}
