//! The runtime of runtree: it reads the state store, applies the rules of `runtree-core` and
//! performs their effects. Programs use the `runtree` crate, not this one.
//!
//! The modules are declared in layers, and each uses only those above it. An [`engine::Engine`] has
//! the components that every process needs, and [`services::Services`] the operations on top of
//! them. A [`coordinator::Coordinator`] runs the background tasks, and [`worker::start_worker`]
//! executes runs through a [`worker::Handler`].
//!
//! The entry points return boxed futures. The body of an `async fn` is compiled again in every
//! crate that awaits it, so without the box each user's program would compile most of this crate.

// Utilities
mod backlog_gauge;
pub mod config;
pub mod encoding;
pub mod error_log;
mod linger_backoff;
pub mod retry;
pub mod scope;
pub mod trace;
pub mod view;

// Reading
pub mod clock;
pub mod reader;

pub mod capacity;
pub mod notification;

// Writing
pub mod publisher;
pub mod replier;

pub mod committer;

pub mod namespace;

// Composition
pub mod engine;

pub mod services;

pub mod ingress;

pub mod coordinator;

pub mod worker;

pub type Result<T> = std::result::Result<T, runtree_core::Problem>;
