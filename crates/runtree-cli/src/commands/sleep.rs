//! `runtree sleep`.

use std::time::Duration;

use jiff::Timestamp;
use runtree_subprocess::protocol::{Operation, SleepRequest};

use crate::{app::App, output::CommandResult};

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub(crate) struct SleepArgs {
    /// How long to sleep, such as 30s or 7d
    #[arg(value_parser = runtree::parse_duration)]
    duration: Option<Duration>,
    /// Sleep until this RFC 3339 time, such as 2027-03-01T09:00:00Z
    #[arg(long, value_name = "TIME")]
    until: Option<Timestamp>,
}

pub(super) async fn sleep(app: &mut App, args: SleepArgs) -> CommandResult {
    app.require_socket_path("sleep")?;
    let request = SleepRequest { duration: args.duration.map(Into::into), until: args.until };
    Ok(app.execute_operation(Operation::Sleep(request)).await?)
}
