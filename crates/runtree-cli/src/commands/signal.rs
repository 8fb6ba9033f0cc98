//! `runtree signal`.

use std::time::Duration;

use runtree::{Code, Json, SignalReceipt};
use runtree_subprocess::protocol::{Operation, SendSignalRequest, SignalWaitRequest};

use crate::{
    app::App,
    input,
    output::{self, CommandResult},
};

const SEND_USAGE: &str = "runtree signal send [OPTIONS] <ID> <NAME>
       runtree signal send [OPTIONS] --activity <ACTIVITY> --run-key <KEY> <NAME>";

#[derive(clap::Subcommand)]
pub(crate) enum SignalSubcommand {
    /// Send a signal to a run, and print that run's id
    #[command(override_usage = SEND_USAGE)]
    Send(SendArgs),
    /// Inside an activity, consume the oldest signal of a name, and print its value as JSON
    Wait {
        /// The signal's name
        name: String,
        /// Exit with status 3 if no signal has arrived within this duration
        #[arg(long, value_name = "DURATION", value_parser = runtree::parse_duration)]
        timeout: Option<Duration>,
    },
}

#[derive(clap::Args)]
pub(crate) struct SendArgs {
    /// The run's id and the signal's name, or with --activity only the name
    #[arg(required = true, value_name = "ID NAME")]
    operands: Vec<String>,
    /// Address the root of this activity that has --run-key; it need not exist yet
    #[arg(long, requires = "run_key")]
    activity: Option<String>,
    /// The idempotency key of that root
    #[arg(long, requires = "activity", value_name = "KEY")]
    run_key: Option<String>,
    /// The signal's value: JSON, @FILE, or - for standard input [default: null]
    #[arg(long, value_name = "JSON", allow_negative_numbers = true)]
    input: Option<String>,
    /// The idempotency key: a run receives one signal for each name and key
    #[arg(long)]
    key: Option<String>,
}

impl SignalSubcommand {
    pub(super) async fn execute(self, app: &mut App) -> CommandResult {
        match self {
            Self::Send(args) => send_signal(app, args).await,
            Self::Wait { name, timeout } => {
                app.require_socket_path("signal wait")?;
                let request = SignalWaitRequest { name, timeout: timeout.map(Into::into) };
                let value: Json = app.execute_operation(Operation::WaitForSignal(request)).await?;
                output::print_lines([value])
            }
        }
    }
}

async fn send_signal(app: &mut App, args: SendArgs) -> CommandResult {
    let SendArgs { operands, activity, run_key, input, key } = args;
    let (ids, name) = match (&operands[..], &activity) {
        ([run_id, name], None) => (vec![run_id.parse()?], name.clone()),
        ([name], Some(_)) => (Vec::new(), name.clone()),
        _ => {
            return Err(Code::InvalidInput
                .with_message(format!(
                    "signal send takes ID NAME, or only NAME with --activity and --run-key, got `{}`",
                    operands.join(" ")
                ))
                .into());
        }
    };
    let input = input::read_optional_json("--input", input.as_deref())?;
    let request = SendSignalRequest { ids, activity, run_key, name, input, key };
    let receipt: SignalReceipt = app.execute_operation(Operation::SendSignal(request)).await?;
    if receipt.duplicate {
        output::print_notice("a signal with this name and key was already sent");
    }
    if app.is_json_output() {
        output::print_json_lines([receipt])
    } else {
        output::print_lines([receipt.run])
    }
}
