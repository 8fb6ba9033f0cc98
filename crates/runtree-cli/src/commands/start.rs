//! `runtree start`.

use runtree::RunId;
use runtree_subprocess::protocol::Operation;

use super::run_output::print_run_ids;
use crate::{
    app::App,
    args::SubmitArgs,
    input,
    item_file::ItemFileArgs,
    output::{self, CommandResult},
};

#[derive(clap::Args)]
pub(crate) struct StartArgs {
    #[command(flatten)]
    submit_args: SubmitArgs,
    /// Start a run for each item of a JSON Lines, CSV or workbook file; - is standard input
    #[arg(id = "item_file", long = "each", value_name = "FILE", conflicts_with = "input")]
    items_path: Option<String>,
    #[command(flatten)]
    file_args: ItemFileArgs,
}

pub(super) async fn start_runs(app: &mut App, args: StartArgs) -> CommandResult {
    let mut request = args.submit_args.into_request()?;
    let run_ids: Vec<RunId> = match args.items_path {
        None => vec![app.execute_operation(Operation::Start(request)).await?],
        Some(path) => {
            let inputs = args.file_args.read_items(&path)?;
            if inputs.is_empty() {
                let file_name = input::get_display_name(&path);
                output::print_notice(format_args!("{file_name} has no inputs"));
            }
            let spinner_message = format!("starting {} runs", inputs.len());
            request.inputs = Some(inputs);
            let submit = app.execute_operation(Operation::Start(request));
            output::run_with_spinner(&spinner_message, submit).await?
        }
    };
    print_run_ids(app, &run_ids).await
}
