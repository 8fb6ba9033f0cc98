//! The address on which a service listens for HTTP.

use runtree::{Client, Code, Problem};
use runtree_server::{DEFAULT_ADDRESS, RouteSet, Server};

#[derive(clap::Args)]
pub(crate) struct ListenArgs {
    /// The address on which to serve the HTTP API, or for `worker` only the probes and metrics
    /// [default: 127.0.0.1:7420; `worker` does not listen by default]
    #[arg(long, env = "RUNTREE_LISTEN", value_name = "HOST:PORT")]
    listen: Option<String>,
}

impl ListenArgs {
    /// Binds a server for `routes`. Without `--listen`, it returns `None` if `routes` is only the
    /// probes or the default address is unavailable.
    pub async fn bind_server(
        &self,
        routes: RouteSet,
        client: &Client,
    ) -> Result<Option<Server>, Problem> {
        let address = self.listen.as_deref().filter(|address| !address.is_empty());
        let server = match address {
            Some(address) => Server::bind(address, routes, client).await?,
            None if routes == RouteSet::Probes => return Ok(None),
            None => match Server::bind(DEFAULT_ADDRESS, routes, client).await {
                Ok(server) => server,
                // Several services may share a host, and the background tasks do not need the API.
                Err(error) if error.code() == Code::Denied => {
                    tracing::warn!(
                        "the HTTP API is disabled; use --listen to choose another address: {error}"
                    );
                    return Ok(None);
                }
                Err(error) => return Err(error),
            },
        };
        // The server derives its connection limit from the descriptor limit when it is spawned.
        runtree_subprocess::raise_descriptor_limit();
        tracing::info!("listening on http://{}", server.address());
        Ok(Some(server))
    }
}
