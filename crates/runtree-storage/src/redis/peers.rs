//! Probes the other hosts of a `redis://A,B` URL, to detect a second primary.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use parking_lot::Mutex;
use redis::{InfoDict, aio::MultiplexedConnection};
use tokio::{task::JoinHandle, time::Instant};
use url::Url;

use super::{client::connect_to_node, url_options::is_sentinel_url};
use crate::{address::Address, server::CONNECT_TIMEOUT};

/// How long a check waits for a probe. A host that exceeds it is not waited for again until
/// it responds in time, and its probes finish in the background.
const PROBE_WAIT_TIMEOUT: Duration = Duration::from_millis(250);
const DEFAULT_REDIS_PORT: u16 = 6_379;

/// A listed host that reports the role of a primary.
pub(super) struct PrimaryHost {
    pub host: String,
    /// The `run_id` in `INFO`, which identifies a Redis process.
    pub run_id: String,
}

pub(super) struct Peers {
    address: Arc<Address>,
    peers: Vec<Arc<Peer>>,
}

struct Peer {
    url: Url,
    state: Mutex<PeerState>,
}

#[derive(Default)]
struct PeerState {
    connection: Option<MultiplexedConnection>,
    /// Its `run_id`, if it responded to the last probe as a primary.
    primary_run_id: Option<String>,
    is_probing: bool,
    is_slow: bool,
}

impl Peers {
    pub fn new(address: Arc<Address>) -> Self {
        let urls = address.urls.iter().filter(|url| !is_sentinel_url(url));
        let peers = urls.map(|url| Arc::new(Peer { url: url.clone(), state: Mutex::default() }));
        Self { peers: peers.collect(), address }
    }

    /// Returns each listed primary other than `own_url`.
    pub async fn find_primaries(&self, own_url: &Url) -> Vec<PrimaryHost> {
        let peers: Vec<_> = self.peers.iter().filter(|peer| peer.url != *own_url).collect();
        let wait_for_probe = async |peer: &&Arc<Peer>| {
            if let Some(probe) = peer.start_probe(&self.address)
                && tokio::time::timeout(PROBE_WAIT_TIMEOUT, probe).await.is_err()
            {
                peer.state.lock().is_slow = true;
            }
        };
        join_all(peers.iter().map(wait_for_probe)).await;
        let mut primaries = Vec::new();
        for peer in peers {
            if let Some(run_id) = peer.state.lock().primary_run_id.clone() {
                primaries.push(PrimaryHost { host: format_host(&peer.url), run_id });
            }
        }
        primaries
    }
}

impl Peer {
    /// Starts a probe unless one is running, and returns it if it should be waited for.
    fn start_probe(self: &Arc<Self>, address: &Arc<Address>) -> Option<JoinHandle<()>> {
        let mut state = self.state.lock();
        if state.is_probing {
            return None;
        }
        state.is_probing = true;
        let probe = tokio::spawn(self.clone().run_probe(address.clone(), state.connection.take()));
        (!state.is_slow).then_some(probe)
    }

    async fn run_probe(
        self: Arc<Self>,
        address: Arc<Address>,
        connection: Option<MultiplexedConnection>,
    ) {
        let started_at = Instant::now();
        let probe = async {
            // A connection that a restart has closed says nothing about the new process.
            if let Some(connection) = connection
                && let Some(response) = read_info(connection).await
            {
                return Some(response);
            }
            let (_, connection) = connect_to_node(&address, &self.url).await.ok()?;
            read_info(connection).await
        };
        let response = tokio::time::timeout(CONNECT_TIMEOUT, probe).await.ok().flatten();
        let (connection, info) = response.unzip();
        let primary_info =
            info.filter(|info| info.get::<String>("role").as_deref() == Some("master"));
        *self.state.lock() = PeerState {
            connection,
            primary_run_id: primary_info.and_then(|info| info.get("run_id")),
            is_probing: false,
            is_slow: started_at.elapsed() > PROBE_WAIT_TIMEOUT,
        };
    }
}

async fn read_info(
    mut connection: MultiplexedConnection,
) -> Option<(MultiplexedConnection, InfoDict)> {
    let mut command = redis::cmd("INFO");
    let info = command.arg(&["server", "replication"]).query_async(&mut connection).await.ok()?;
    Some((connection, info))
}

pub(super) fn format_host(url: &Url) -> String {
    format!("{}:{}", url.host_str().unwrap_or_default(), url.port().unwrap_or(DEFAULT_REDIS_PORT))
}
