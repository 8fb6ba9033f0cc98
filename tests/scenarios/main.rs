//! End-to-end scenarios with real processes. Those that need RabbitMQ and Redis run under
//! `tests/run`.

#[cfg(feature = "server-tests")]
mod access;
mod batched_claims;
#[cfg(feature = "server-tests")]
mod broker_limits;
#[cfg(feature = "server-tests")]
mod broker_quotas;
mod command_activities;
mod command_line;
mod damaged_data;
mod deadlocks;
#[cfg(feature = "server-tests")]
mod deferred_exchanges;
#[cfg(feature = "server-tests")]
mod durability;
mod formats;
mod fuzz;
#[cfg(feature = "server-tests")]
mod ingress_exchanges;
mod instances;
mod json_values;
mod late_crashes;
mod limits;
mod logs;
mod namespace;
#[cfg(feature = "server-tests")]
mod outages;
mod permits;
mod recovery;
#[cfg(feature = "server-tests")]
mod redis_urls;
mod retention;
mod run_command;
mod run_trees;
mod rust_api;
#[cfg(feature = "server-tests")]
mod security;
#[cfg(feature = "server-tests")]
mod server_errors;
mod stalls;
mod stored_schedules;
mod validation_errors;
mod workers;

const FIXTURE_BINARY: &str = env!("CARGO_BIN_EXE_fixture");

/// Short enough for a test to wait until it expires, and long enough to renew on a loaded machine.
const SHORT_LEASE: &str = "3s";
