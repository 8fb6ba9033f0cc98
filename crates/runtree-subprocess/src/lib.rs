//! Runs external programs as runtree activities, which the manual calls command activities.
//!
//! - [`run_program`] starts a [`Program`] for one attempt, with the input on stdin and the output
//!   on stdout.
//! - [`PersistentProcess`] keeps one process alive across runs, for an activity with `keep_active`.
//! - [`Launcher`] spawns the processes of both. It also starts the [`watchdog`], which kills them
//!   if the worker dies.
//! - Each process gets a private Unix socket, on which it sends the requests of [`protocol`] to act
//!   as its run. [`send_request`] is the client of that socket, and [`Caller`] executes a request.
//! - [`run_command_as_step`] is the client of a step, which occupies one connection until it ends.
//!
//! The launcher starts the watchdog by executing the current binary, so that binary must implement
//! the subcommand [`watchdog::SUBCOMMAND`], as `runtree_cli::main` does.

#![warn(missing_docs)]

mod connection;
mod descriptors;
mod executor;
mod launcher;
mod output_reader;
mod persistent;
mod program;
pub mod protocol;
mod runtime_directory;
mod session;
mod single_run;
mod socket_client;
mod socket_server;
mod step_command;
mod step_server;
pub mod watchdog;

pub use crate::{
    descriptors::raise_descriptor_limit,
    executor::{Caller, submit_with_options},
    launcher::Launcher,
    persistent::PersistentProcess,
    program::{OutputFormat, PERMANENT_FAILURE_EXIT_CODE, Program, find_executable},
    single_run::run_program,
    socket_client::send_request,
    step_command::run_command_as_step,
};
