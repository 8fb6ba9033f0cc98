//! A run as AMQP replies, the HTTP API and the command line show it. `runtree` re-exports these
//! types.

mod run;
mod run_id;

pub use self::{
    run::{PendingReason, Run, WaitingFor, build_run_view, get_scheduled_at, to_timestamp},
    run_id::RunId,
};
