//! Spawns programs, each with its own process group, socket and environment variables.

use std::{
    env,
    ffi::OsString,
    io,
    path::PathBuf,
    process::Stdio,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use parking_lot::Mutex;
use runtree::Context;
use tokio::process::{Child, Command};

use crate::{
    descriptors::raise_descriptor_limit,
    program::{Program, find_executable},
    protocol::SOCKET_PATH_VARIABLE,
    runtime_directory::RuntimeDirectory,
    socket_server::SocketServer,
    watchdog::ProcessGroup,
};

/// Spawns the subprocesses of one worker.
pub struct Launcher {
    /// Resolved at construction, because `current_exe` no longer returns a usable path once an
    /// upgrade has replaced the file.
    binary_path: PathBuf,
    /// Created at the first launch.
    environment: Mutex<Option<Arc<LaunchEnvironment>>>,
    /// The file name of the next socket.
    next_socket_number: AtomicU64,
}

/// The state that all launches share.
struct LaunchEnvironment {
    runtime_directory: RuntimeDirectory,
    /// The worker's environment variables that subprocesses must not inherit.
    private_variables: Vec<OsString>,
}

pub(crate) enum LaunchMode {
    /// The process executes one attempt. Its stdin, stdout and stderr are pipes.
    SingleRun,
    /// The process executes many runs, and receives the details of each on its socket.
    Persistent { stdout: Stdio, stderr: Stdio },
}

pub(crate) struct LaunchedProcess {
    pub child: Child,
    pub process_group: ProcessGroup,
    pub socket_server: SocketServer,
}

impl Default for Launcher {
    fn default() -> Self {
        Self::new()
    }
}

impl Launcher {
    /// Creates a launcher. The runtime directory and the watchdog are created at the first launch.
    pub fn new() -> Self {
        Self {
            binary_path: env::current_exe().unwrap_or_else(|_| "runtree".into()),
            environment: Mutex::default(),
            next_socket_number: AtomicU64::new(0),
        }
    }

    fn get_or_create_environment(&self) -> io::Result<Arc<LaunchEnvironment>> {
        let mut cached_environment = self.environment.lock();
        if let Some(environment) = &*cached_environment
            && environment.runtime_directory.is_usable()
        {
            return Ok(environment.clone());
        }
        // Each subprocess uses five descriptors, even while it waits, and 1,024 is a common limit.
        raise_descriptor_limit();
        let environment = Arc::new(LaunchEnvironment {
            runtime_directory: RuntimeDirectory::create(&self.binary_path)?,
            private_variables: list_private_variables(),
        });
        *cached_environment = Some(environment.clone());
        Ok(environment)
    }

    pub(crate) fn launch_program(
        &self,
        context: &Context,
        program: &Program,
        mode: LaunchMode,
    ) -> runtree::Result<LaunchedProcess> {
        let environment = self.get_or_create_environment().map_err(|error| {
            format!("cannot set up the runtime directory for command activities: {error}")
        })?;
        let RuntimeDirectory { path: directory_path, search_path, watchdog } =
            &environment.runtime_directory;
        let socket_number = self.next_socket_number.fetch_add(1, Ordering::Relaxed);
        let socket_server = SocketServer::bind(directory_path.join(socket_number.to_string()))?;

        let name = &program.command[0];
        // Given a bare name and a modified `PATH`, the standard library would fork the whole worker
        // instead of calling posix_spawn.
        let executable = find_executable(name, &program.working_directory, search_path);
        let mut command = Command::new(executable.unwrap_or_else(|| name.into()));
        for variable in &environment.private_variables {
            command.env_remove(variable);
        }
        command
            .arg0(name)
            .args(&program.command[1..])
            .current_dir(&program.working_directory)
            .env("PATH", search_path)
            .env(SOCKET_PATH_VARIABLE, socket_server.path())
            .env("RUNTREE_ACTIVITY", context.activity())
            .env("RUNTREE_HOOK_SECONDS", program.hook_timeout.as_secs_f64().to_string())
            .process_group(0);
        match mode {
            LaunchMode::SingleRun => {
                set_run_variables(&mut command, context);
                command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
            }
            LaunchMode::Persistent { stdout, stderr } => {
                command.stdin(Stdio::null()).stdout(stdout).stderr(stderr);
            }
        }

        let child = command.spawn().map_err(|error| format!("cannot run `{name}`: {error}"))?;
        let process_id = child.id().ok_or("the program has no process id")?;
        let process_group = watchdog.register_group(process_id);
        Ok(LaunchedProcess { child, process_group, socket_server })
    }
}

/// Lists the variables that may hold the worker's credentials or its own trace context.
fn list_private_variables() -> Vec<OsString> {
    let is_private = |name: &str| {
        name.starts_with("RUNTREE_")
            || (name.starts_with("OTEL_") && name.ends_with("HEADERS"))
            || ["TRACEPARENT", "TRACESTATE"].contains(&name)
    };
    env::vars_os()
        .map(|(name, _)| name)
        .filter(|name| is_private(&name.to_string_lossy()))
        .collect()
}

/// Sets the environment variables that describe the run of `context`.
fn set_run_variables(command: &mut Command, context: &Context) {
    command.env("RUNTREE_RUN_ID", context.id().to_string());
    command.env("RUNTREE_ATTEMPT", context.attempt().to_string());
    if let Some(parent_id) = context.parent_id() {
        command.env("RUNTREE_PARENT_ID", parent_id.to_string());
    }
    if let Some(scheduled_at) = context.scheduled_at() {
        command.env("RUNTREE_SCHEDULED_AT", scheduled_at.to_string());
    }
    command.env("TRACEPARENT", context.traceparent());
    if let Some(tracestate) = context.tracestate() {
        command.env("TRACESTATE", tracestate);
    }
}
