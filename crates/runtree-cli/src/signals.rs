//! Handles SIGTERM and SIGINT, and acts as the init process of a container.

use std::io;

use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, kill_process, wait};
use tokio::signal::unix::{self, SignalKind};

use crate::output::{CommandResult, EarlyExit};

/// By shell convention, a process that signal N terminates exits with 128 + N.
const SIGNAL_EXIT_CODE_BASE: i32 = 128;
const EXIT_INTERRUPTED: u8 = (SIGNAL_EXIT_CODE_BASE + Signal::INT.as_raw()) as u8;

/// Receives SIGTERM and SIGINT.
pub(crate) struct ShutdownSignals {
    terminate: unix::Signal,
    interrupt: unix::Signal,
}

impl ShutdownSignals {
    /// Installs the handlers, after which neither signal terminates the process.
    pub fn install() -> io::Result<Self> {
        Ok(Self {
            terminate: unix::signal(SignalKind::terminate())?,
            interrupt: unix::signal(SignalKind::interrupt())?,
        })
    }

    pub async fn wait_for_signal(&mut self) -> Signal {
        tokio::select! {
            _ = self.terminate.recv() => Signal::TERM,
            _ = self.interrupt.recv() => Signal::INT,
        }
    }

    /// Awaits `future`. It returns `None` if a signal arrives first.
    pub async fn run_until_signal<T>(&mut self, future: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            output = future => Some(output),
            _ = self.wait_for_signal() => None,
        }
    }

    /// Awaits the graceful `shutdown`. SIGINT aborts it, and a further SIGTERM does not.
    pub async fn wait_for_shutdown(&mut self, shutdown: impl Future<Output = ()>) -> CommandResult {
        tokio::select! {
            () = shutdown => Ok(()),
            _ = self.interrupt.recv() => Err(EarlyExit::Silent(EXIT_INTERRUPTED)),
        }
    }
}

/// Executes this command line again in a child process, forwards signals to it, and reaps zombies
/// until it exits. In a container, process 1 inherits every orphan and must reap it.
pub(crate) async fn run_init_process() -> CommandResult {
    let mut shutdown_signals = ShutdownSignals::install()?;
    let mut child_exits = unix::signal(SignalKind::child())?;
    let mut command = std::process::Command::new(std::env::current_exe()?);
    command.args(std::env::args_os().skip(1));
    let child_pid = Pid::from_child(&command.spawn()?);
    loop {
        tokio::select! {
            _ = shutdown_signals.wait_for_signal() => {
                // Always SIGTERM: a terminal has already sent its SIGINT to the child, and a second
                // one would abort the graceful shutdown.
                let _ = kill_process(child_pid, Signal::TERM);
            }
            _ = child_exits.recv() => {}
        }
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            if pid == child_pid {
                return Err(EarlyExit::Silent(get_exit_code(status) as u8));
            }
        }
    }
}

fn get_exit_code(status: WaitStatus) -> i32 {
    if let Some(exit_code) = status.exit_status() {
        return exit_code;
    }
    match status.terminating_signal() {
        Some(signal) if signal != Signal::TERM.as_raw() => SIGNAL_EXIT_CODE_BASE + signal,
        // SIGTERM can kill the child only before it installs its handlers, which is a clean stop.
        _ => 0,
    }
}
