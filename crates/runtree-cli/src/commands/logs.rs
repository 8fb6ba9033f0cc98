//! `runtree logs`.

use runtree::{LogLine, RunId};
use runtree_subprocess::protocol::Operation;

use crate::{
    app::App,
    escape::escape_text,
    output::{self, CommandResult},
    render::format_timestamp,
};

pub(super) async fn print_logs(app: &mut App, run_id: RunId) -> CommandResult {
    let operation = Operation::Logs(run_id.into());
    let log_lines: Vec<LogLine> = app.execute_operation(operation).await?;
    if app.is_json_output() {
        return output::print_json_lines(log_lines);
    }
    output::print_lines(log_lines.iter().map(format_log_line))
}

fn format_log_line(line: &LogLine) -> String {
    format!(
        "{}  #{}  {}",
        format_timestamp(line.recorded_at),
        line.attempt,
        escape_text(&line.text)
    )
}
