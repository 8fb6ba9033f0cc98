//! `runtree params`.

use runtree::{Json, RunId};
use runtree_subprocess::protocol::{GetParamRequest, Operation, SetParamRequest};

use crate::{
    app::App,
    input,
    output::{self, CommandResult},
};

#[derive(clap::Args)]
pub(crate) struct ParamsArgs {
    #[command(subcommand)]
    subcommand: ParamsSubcommand,
    /// The run whose parameters are read or set [default: inside an activity, the current run]
    #[arg(long, global = true, value_name = "ID")]
    run: Option<RunId>,
}

#[derive(clap::Subcommand)]
enum ParamsSubcommand {
    /// Print a parameter, or null if it is not set; without KEY, print all parameters
    Get { key: Option<String> },
    /// Set a parameter; the value null removes it
    Set {
        key: String,
        /// JSON, @FILE, or - for standard input
        #[arg(value_name = "JSON", allow_negative_numbers = true)]
        value: String,
    },
}

impl ParamsArgs {
    pub(super) async fn execute(self, app: &mut App) -> CommandResult {
        let ids = Vec::from_iter(self.run);
        match self.subcommand {
            ParamsSubcommand::Get { key } => {
                let operation = Operation::GetParam(GetParamRequest { ids, key });
                let value: Json = app.execute_operation(operation).await?;
                output::print_lines([value])
            }
            ParamsSubcommand::Set { key, value } => {
                let value = Some(input::read_json("the value", &value)?);
                let operation = Operation::SetParam(SetParamRequest { ids, key, value });
                Ok(app.execute_operation(operation).await?)
            }
        }
    }
}
