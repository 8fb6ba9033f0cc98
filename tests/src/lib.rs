//! Harness for the integration tests: test environments, child processes, servers, and a TCP proxy
//! that injects network faults.

mod environment;
pub mod mixed_workload;
mod process;
mod proxy;
pub mod scripted_activity;
mod server;
mod timeout;

pub use crate::{
    environment::{Backend, TestEnvironment},
    process::{CommandOutput, Process, is_process_alive, run_program},
    proxy::Proxy,
    server::{Server, find_free_port, get_shared_amqp_url, get_shared_redis_url, run_rabbitmqctl},
    timeout::{TEST_TIMEOUT, run_with_timeout, wait_until},
};

/// Name of the event log, in the working directory of a test's processes. Activities append one
/// line for each event. The shell and Python activities of the tests use the same name.
pub const EVENT_LOG_FILE: &str = "ledger";

/// Generates two tests from each function, which takes a [`TestEnvironment`]: `embedded::NAME` on
/// SQLite, and `servers::NAME` on RabbitMQ and Redis.
#[macro_export]
macro_rules! on_both_backends {
    (binary = $binary:expr; $(async fn $name:ident $parameters:tt $body:block)*) => {
        $(async fn $name $parameters $body)*
        mod embedded {
            $crate::on_both_backends!(@tests Embedded, $binary, $($name)*);
        }
        #[cfg(feature = "server-tests")]
        mod servers {
            $crate::on_both_backends!(@tests Servers, $binary, $($name)*);
        }
    };
    (@tests $backend:ident, $binary:expr, $($name:ident)*) => {
        use super::*;
        $(#[tokio::test]
        async fn $name() {
            let env = $crate::TestEnvironment::new($crate::Backend::$backend, $binary).await;
            $crate::run_with_timeout(super::$name(env)).await;
        })*
    };
}

/// Runs the Rust examples of the README and the manual as doctests.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/flows.md")]
#[doc = include_str!("../../docs/instances.md")]
#[doc = include_str!("../../docs/limits.md")]
#[doc = include_str!("../../docs/long-running-work.md")]
#[doc = include_str!("../../docs/rust.md")]
#[doc = include_str!("../../docs/triggers.md")]
struct Manual;
