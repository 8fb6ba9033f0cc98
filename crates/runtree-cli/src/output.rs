//! The process's output and exit code. Data goes to stdout, and everything else to stderr.
//!
//! Every function here but [`print_verbatim`] escapes the characters that could control a terminal.

use std::{
    fmt::Display,
    io::{self, BufWriter, Write},
    process::ExitCode,
    time::Duration,
};

use indicatif::{ProgressBar, ProgressFinish};
use runtree::{Code, Problem};
use serde::Serialize;

use crate::escape::{escape_json, escape_output, escape_text};

/// A step, or the run of `run`, `call` or `flow run --wait`, did not succeed.
pub(crate) const EXIT_RUN_FAILED: u8 = 1;
/// The request was rejected.
pub(crate) const EXIT_REJECTED: u8 = 2;
/// A server was unreachable, or a wait timed out.
pub(crate) const EXIT_UNREACHABLE: u8 = 3;

/// An operation that completes sooner than this shows no spinner.
const SPINNER_DELAY: Duration = Duration::from_millis(500);
const SPINNER_TICK_INTERVAL: Duration = Duration::from_millis(100);

/// The result of a subcommand.
pub(crate) type CommandResult<T = ()> = Result<T, EarlyExit>;

/// The reason that a subcommand stopped before it had completed.
pub(crate) enum EarlyExit {
    /// The error is printed, and its code determines the exit code.
    Error(Problem),
    /// The process exits with this code, and prints nothing more.
    Silent(u8),
}

impl From<Problem> for EarlyExit {
    fn from(error: Problem) -> Self {
        Self::Error(error)
    }
}

impl From<io::Error> for EarlyExit {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            // The reader has closed the pipe deliberately, as `head` does.
            io::ErrorKind::BrokenPipe => Self::Silent(0),
            _ => Self::Error(Code::Denied.with_message(error.to_string())),
        }
    }
}

impl EarlyExit {
    /// Prints the error, if there is one, and returns the exit code.
    pub fn report(self) -> ExitCode {
        let error = match self {
            Self::Silent(exit_code) => return ExitCode::from(exit_code),
            Self::Error(error) => error,
        };
        print_error(&error.to_string());
        ExitCode::from(match error.code() {
            Code::CallFailed => EXIT_RUN_FAILED,
            Code::Unreachable => EXIT_UNREACHABLE,
            _ => EXIT_REJECTED,
        })
    }
}

/// Prints the help, the version or a usage error. An error may quote an argument, so it is escaped.
pub(crate) fn report_usage(error: &clap::Error) -> ExitCode {
    if !error.use_stderr() {
        error.exit();
    }
    let message = error.render();
    let text = if console::colors_enabled_stderr() {
        message.ansi().to_string()
    } else {
        message.to_string()
    };
    print_notice(text.trim_end());
    ExitCode::from(error.exit_code() as u8)
}

/// Prints `message` on stderr.
pub(crate) fn print_notice(message: impl Display) {
    let text = message.to_string();
    let _ = writeln!(io::stderr(), "{}", escape_output(&text, console::colors_enabled_stderr()));
}

/// Prints `message` on stderr, labelled as an error.
pub(crate) fn print_error(message: &str) {
    let label = console::style("error:").red().bold().for_stderr();
    print_notice(format_args!("{label} {}", escape_text(message)));
}

/// Prints `text` on stdout unchanged, for a program to read.
pub(crate) fn print_verbatim(text: &str) -> CommandResult {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes())?;
    Ok(stdout.flush()?)
}

/// Prints `lines` on stdout.
pub(crate) fn print_lines(lines: impl IntoIterator<Item = impl Display>) -> CommandResult {
    let mut stdout = BufWriter::new(io::stdout().lock());
    for line in lines {
        writeln!(stdout, "{}", escape_output(&line.to_string(), console::colors_enabled()))?;
    }
    Ok(stdout.flush()?)
}

/// Prints `documents` on stdout as JSON Lines.
pub(crate) fn print_json_lines(
    documents: impl IntoIterator<Item = impl Serialize>,
) -> CommandResult {
    let mut stdout = BufWriter::new(io::stdout().lock());
    for document in documents {
        let json = serde_json::to_string(&document).map_err(io::Error::from)?;
        writeln!(stdout, "{}", escape_json(&json))?;
    }
    Ok(stdout.flush()?)
}

/// Awaits `future`. If stderr is a terminal, it shows a spinner with `message` after
/// [`SPINNER_DELAY`].
pub(crate) async fn run_with_spinner<T>(message: &str, future: impl Future<Output = T>) -> T {
    let mut future = std::pin::pin!(future);
    if let Ok(output) = tokio::time::timeout(SPINNER_DELAY, &mut future).await {
        return output;
    }
    let spinner = ProgressBar::new_spinner()
        .with_finish(ProgressFinish::AndClear)
        .with_message(escape_text(message).into_owned());
    if !spinner.is_hidden() {
        spinner.enable_steady_tick(SPINNER_TICK_INTERVAL);
    }
    future.await
}
