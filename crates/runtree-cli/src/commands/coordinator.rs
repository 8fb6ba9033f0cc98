//! `runtree coordinator`.

use runtree::{Coordinator, Problem};
use runtree_server::{RouteSet, RunningServer};

use crate::{app::App, listen::ListenArgs, output::CommandResult, signals::ShutdownSignals};

pub(super) async fn run_coordinator(app: &mut App, listen_args: ListenArgs) -> CommandResult {
    let mut signals = ShutdownSignals::install()?;
    let Some(start_result) = signals.run_until_signal(start_coordinator(app, listen_args)).await
    else {
        return Ok(());
    };
    let (coordinator, server) = start_result?;
    tracing::info!("the coordinator has started");

    signals.wait_for_signal().await;
    let stop_server = async {
        if let Some(server) = server {
            server.stop().await;
        }
    };
    let shutdown = async {
        tokio::join!(coordinator.stop(), stop_server);
    };
    signals.wait_for_shutdown(shutdown).await
}

async fn start_coordinator(
    app: &mut App,
    listen_args: ListenArgs,
) -> Result<(Coordinator, Option<RunningServer>), Problem> {
    let client = app.get_client_with_retry().await?;
    app.publish_definitions().await?;
    let server = listen_args.bind_server(RouteSet::Api, &client).await?;
    let coordinator = Coordinator::spawn(&client).await?;
    let check_readiness = || Ok(());
    Ok((coordinator, server.map(|server| server.spawn(check_readiness))))
}
