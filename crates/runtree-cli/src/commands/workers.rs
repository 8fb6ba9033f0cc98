//! `runtree workers`.

use crate::{
    app::App,
    output::{self, CommandResult},
    render::{format_table, format_timestamp},
};

pub(super) async fn list_workers(app: &mut App) -> CommandResult {
    let workers = app.get_client().await?.workers().await?;
    if app.is_json_output() {
        return output::print_json_lines(workers);
    }
    let rows = workers.into_iter().map(|worker| {
        [
            worker.name,
            format!("{:?}", worker.state).to_lowercase(),
            format!("{}/{}", worker.busy_count, worker.slot_count),
            worker.waiting_count.to_string(),
            format_timestamp(worker.started_at),
            worker.activities.join(", "),
        ]
    });
    let header = ["NAME", "STATE", "BUSY", "WAITING", "STARTED", "ACTIVITIES"];
    output::print_lines(format_table(header, rows))
}
