//! `runtree call`.

use std::time::Duration;

use runtree::{Client, Json, Problem};
use runtree_subprocess::protocol::Operation;

use crate::{
    app::App,
    args::SubmitArgs,
    escape::escape_text,
    output::{self, CommandResult},
};

/// How long a call waits before it checks whether any worker has the activity.
const NO_WORKER_WARNING_DELAY: Duration = Duration::from_secs(2);

pub(super) async fn call_activity(app: &mut App, args: SubmitArgs) -> CommandResult {
    let activity = args.activity.clone();
    let request = args.into_request()?;
    let spinner_message = format!("waiting for {activity}");
    if !app.is_inside_activity() {
        let client = app.get_client().await?;
        let scope = request.scope.clone().unwrap_or_default();
        tokio::spawn(warn_if_no_worker(client, scope, activity));
    }
    let call = app.execute_operation(Operation::Call(request));
    let run_output: Json = output::run_with_spinner(&spinner_message, call).await?;
    output::print_lines([run_output])
}

async fn warn_if_no_worker(client: Client, scope: String, activity: String) -> Result<(), Problem> {
    tokio::time::sleep(NO_WORKER_WARNING_DELAY).await;
    let full_name = client.find_activity_in_scope(&scope, &activity).await?.name;
    if let Some(stats) = client.inspect().get_activity_stats().await?.get(&full_name)
        && stats.pending_count > 0
        && stats.worker_count == 0
    {
        output::print_notice(format_args!(
            "no worker can take `{}` yet; the run stays pending until one starts",
            escape_text(&full_name)
        ));
    }
    Ok(())
}
