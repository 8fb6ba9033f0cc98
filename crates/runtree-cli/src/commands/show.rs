//! `runtree show`.

use runtree::RunId;

use super::run_output::get_run;
use crate::{
    app::App,
    output::{self, CommandResult},
    render::format_run_details,
};

pub(super) async fn show_run(app: &mut App, run_id: RunId) -> CommandResult {
    let run = get_run(app, run_id).await?;
    if app.is_json_output() {
        output::print_json_lines([run])
    } else {
        output::print_lines(format_run_details(&run))
    }
}
