//! The subcommands, one in each file, and the helpers that they share.

mod activities;
mod apply;
mod calendar;
mod call;
mod cancel;
mod complete;
mod coordinator;
mod doctor;
mod flow;
mod inbox;
mod init;
mod list;
mod live_tree;
mod logs;
mod params;
mod progress;
mod queue;
mod rejected;
mod resume;
mod retry;
mod run;
mod run_notices;
mod run_output;
mod show;
mod signal;
mod sleep;
mod start;
mod step;
mod tree;
mod trigger;
mod wait;
mod worker;
mod workers;

use std::path::PathBuf;

use clap::{CommandFactory, Parser};
use runtree::RunId;
use runtree_server::RouteSet;
use runtree_subprocess::{protocol::SOCKET_PATH_VARIABLE, watchdog};

use crate::{
    app::App,
    args::{GlobalArgs, SubmitArgs},
    listen::ListenArgs,
    output::{self, CommandResult},
};

/// A job system whose activities start, wait for, call and queue their children.
///
/// Exit status: 0 success, 1 a run or a step did not succeed, 2 the request was rejected, 3 a
/// server was unreachable or a wait timed out.
#[derive(Parser)]
#[command(name = "runtree", version)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub subcommand: Subcommand,
    #[command(flatten)]
    pub global_args: GlobalArgs,
}

#[derive(clap::Subcommand)]
pub(crate) enum Subcommand {
    /// Create a runtree.toml with an example activity
    Init,
    /// Execute a run and its descendants in this process, and print its output
    Run(SubmitArgs),
    /// Run a worker, the coordinator, the HTTP API and the dashboard, creating the embedded store
    /// if needed
    Dev(worker::WorkerArgs),
    /// Execute runs until SIGTERM or SIGINT
    Worker(worker::WorkerArgs),
    /// Run the background tasks, the HTTP API and the dashboard until SIGTERM or SIGINT
    Coordinator(ListenArgs),
    /// Submit a run, and print its id
    Start(start::StartArgs),
    /// Submit a run, wait for it, and print its output as JSON
    Call(SubmitArgs),
    /// Wait for runs to end, and print each final status
    Wait(wait::WaitArgs),
    /// Submit a run that is deferred until another has ended, and print its id
    Queue(queue::QueueArgs),
    /// Print a run's record
    Show { id: RunId },
    /// Print a run with its descendants
    Tree { id: RunId },
    /// Print a run's log
    Logs { id: RunId },
    /// Cancel a run and its started and called descendants, and print its status
    Cancel { id: RunId },
    /// Retry a run that has ended, reusing what succeeded, and print the new run's id
    Retry(retry::RetryArgs),
    /// Resume a run that a replay mismatch has blocked, and print its status
    Resume(resume::ResumeArgs),
    /// Send a signal to a run, or wait for one inside an activity
    #[command(subcommand)]
    Signal(signal::SignalSubcommand),
    /// List runs, newest first
    List(list::ListArgs),
    /// Complete or fail a manual run, and print its status
    Complete(complete::CompleteArgs),
    /// Start a flow, show its progress, and list or retry its failed items
    #[command(subcommand)]
    Flow(flow::FlowSubcommand),
    /// Push, list, move and remove inbox items
    #[command(subcommand)]
    Inbox(inbox::InboxSubcommand),
    /// List, pause, resume and remove triggers and schedules
    #[command(subcommand)]
    Trigger(trigger::TriggerSubcommand),
    /// Check a file of non-working days, or write a template for one
    #[command(subcommand)]
    Calendar(calendar::CalendarSubcommand),
    /// Read or set a run's parameters
    Params(params::ParamsArgs),
    /// Write the definitions of runtree.toml to the catalog atomically, and print the changes
    Apply(apply::ApplyArgs),
    /// List the activities in the catalog, or show how a name is resolved
    Activities(activities::ActivitiesArgs),
    /// List the workers
    Workers,
    /// Check the servers, the backlog and the trace collector, and suggest a fix for each problem
    Doctor,
    /// List, retry and remove rejected AMQP messages
    #[command(subcommand)]
    Rejected(rejected::RejectedSubcommand),
    /// Inside an activity, execute a command once, and record and print its stdout
    Step(step::StepArgs),
    /// Inside an activity, wait without a slot; a later attempt waits only for the remainder
    Sleep(sleep::SleepArgs),
    /// Inside an activity, report the run's progress
    Progress { done: u64, total: u64 },
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// The watchdog, which a worker starts to kill its subprocesses if it dies
    #[command(name = watchdog::SUBCOMMAND, hide = true)]
    Watchdog { runtime_directory: PathBuf },
}

impl Subcommand {
    /// Whether it runs until it receives a signal.
    pub fn is_service(&self) -> bool {
        matches!(self, Self::Dev(_) | Self::Worker(_) | Self::Coordinator(_))
    }

    /// Whether it spawns a worker or a coordinator.
    pub fn needs_background_tasks(&self) -> bool {
        self.is_service() || matches!(self, Self::Run(_))
    }

    /// Whether it creates or changes runs in this process, and so may have spans to export.
    pub fn may_export_traces(&self) -> bool {
        let modifies_runs = matches!(
            self,
            Self::Start(_)
                | Self::Call(_)
                | Self::Queue(_)
                | Self::Cancel { .. }
                | Self::Rejected(_)
                | Self::Complete(_)
                | Self::Retry(_)
                | Self::Resume(_)
                | Self::Signal(_)
                | Self::Flow(flow::FlowSubcommand::Run(_) | flow::FlowSubcommand::Retry(_))
        );
        // Inside an activity, the worker executes the operation and exports its spans.
        let is_inside_activity = std::env::var_os(SOCKET_PATH_VARIABLE).is_some();
        self.needs_background_tasks() || (modifies_runs && !is_inside_activity)
    }

    pub async fn execute(self, app: &mut App) -> CommandResult {
        app.allow_live_migration = self.is_service();
        app.may_create_store = matches!(self, Self::Init | Self::Run(_) | Self::Dev(_));
        match self {
            Self::Init => init::create_project(app).await,
            Self::Run(args) => run::execute_run_tree(app, args).await,
            Self::Dev(args) => worker::run_worker(app, args, RouteSet::Api).await,
            Self::Worker(args) => worker::run_worker(app, args, RouteSet::Probes).await,
            Self::Coordinator(args) => coordinator::run_coordinator(app, args).await,
            Self::Start(args) => start::start_runs(app, args).await,
            Self::Call(args) => call::call_activity(app, args).await,
            Self::Wait(args) => wait::wait_for_runs(app, args).await,
            Self::Queue(args) => queue::queue_run(app, args).await,
            Self::Show { id } => show::show_run(app, id).await,
            Self::Tree { id } => tree::print_tree(app, id).await,
            Self::Logs { id } => logs::print_logs(app, id).await,
            Self::Cancel { id } => cancel::cancel_run(app, id).await,
            Self::Retry(args) => retry::retry_run(app, args).await,
            Self::Resume(args) => resume::resume_run(app, args).await,
            Self::Signal(subcommand) => subcommand.execute(app).await,
            Self::Step(args) => step::run_step(app, args).await,
            Self::Sleep(args) => sleep::sleep(app, args).await,
            Self::List(args) => list::list_runs(app, args).await,
            Self::Activities(args) => activities::list_activities(app, args).await,
            Self::Complete(args) => complete::complete_run(app, args).await,
            Self::Flow(subcommand) => subcommand.execute(app).await,
            Self::Inbox(subcommand) => subcommand.execute(app).await,
            Self::Trigger(subcommand) => subcommand.execute(app).await,
            Self::Calendar(subcommand) => subcommand.execute(app),
            Self::Params(args) => args.execute(app).await,
            Self::Apply(args) => apply::apply_definitions(app, args).await,
            Self::Workers => workers::list_workers(app).await,
            Self::Doctor => doctor::run_checks(app).await,
            Self::Rejected(subcommand) => subcommand.execute(app).await,
            Self::Progress { done, total } => progress::report_progress(app, done, total).await,
            Self::Completions { shell } => print_completions(shell),
            Self::Watchdog { runtime_directory } => Ok(watchdog::run_watchdog(&runtime_directory)?),
        }
    }
}

fn print_completions(shell: clap_complete::Shell) -> CommandResult {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "runtree", &mut script);
    output::print_lines([String::from_utf8_lossy(&script)])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn argument_definitions_are_consistent() {
        Cli::command().debug_assert();
    }
}
