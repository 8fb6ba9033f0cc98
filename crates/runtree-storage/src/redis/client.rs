//! Configures the redis crate's clients, for one node and for a Cluster.

use std::time::Duration;

use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, ConnectionInfo, IntoConnectionInfo,
    TlsCertificates, aio::MultiplexedConnection, cluster::ClusterClient,
    cluster_async::ClusterConnection, io::tcp::TcpSettings,
};
use url::Url;

use super::errors::map_error;
use crate::{Result, address::Address, error::build_url_error, server::CONNECT_TIMEOUT};

/// Callers retry failed commands, so the Cluster client's retries only need to follow a moved slot.
const CLUSTER_RETRY_COUNT: u32 = 3;
const CLUSTER_MIN_RETRY_DELAY_MS: u64 = 10;
const CLUSTER_MAX_RETRY_DELAY_MS: u64 = 100;
/// A fraction of [`CONNECT_TIMEOUT`], so that one dead node does not fail the whole connection.
const CLUSTER_NODE_CONNECT_TIMEOUT: Duration = CONNECT_TIMEOUT.checked_div(4).unwrap();

/// Connects to the host of `url`. The connection has no timeouts, because callers apply their own.
pub(super) async fn connect_to_node(
    address: &Address,
    url: &Url,
) -> Result<(Client, MultiplexedConnection)> {
    let certificates = read_tls_certificates(address)?;
    let connection_info = build_connection_info(url)?;
    let client = match certificates {
        Some(certificates) => Client::build_with_tls(connection_info, certificates),
        None => Client::open(connection_info),
    };
    let client = client.map_err(|error| build_url_error("Redis", error))?;
    let config =
        AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
    let connection = client
        .get_multiplexed_async_connection_with_config(&config)
        .await
        .map_err(|error| map_error(&address.server, error))?;
    Ok((client, connection))
}

/// Connects to a Cluster, with the hosts of `address` as the seed nodes.
pub(super) async fn connect_to_cluster(address: &Address) -> Result<ClusterConnection> {
    let seed_nodes: Vec<_> =
        address.urls.iter().map(build_connection_info).collect::<Result<_>>()?;
    let mut builder = ClusterClient::builder(seed_nodes)
        .retries(CLUSTER_RETRY_COUNT)
        .min_retry_wait(CLUSTER_MIN_RETRY_DELAY_MS)
        .max_retry_wait(CLUSTER_MAX_RETRY_DELAY_MS)
        .connection_timeout(CLUSTER_NODE_CONNECT_TIMEOUT)
        .tcp_settings(build_tcp_settings());
    if let Some(certificates) = read_tls_certificates(address)? {
        builder = builder.certs(certificates);
    }
    let client = builder.build().map_err(|error| map_error(&address.server, error))?;
    client.get_async_connection().await.map_err(|error| map_error(&address.server, error))
}

fn build_connection_info(url: &Url) -> Result<ConnectionInfo> {
    let plain_url = url.as_str().replacen("+sentinel", "", 1);
    let connection_info =
        plain_url.into_connection_info().map_err(|error| build_url_error("Redis", error))?;
    Ok(connection_info.set_tcp_settings(build_tcp_settings()))
}

/// Sets `TCP_NODELAY`, because Nagle's algorithm would delay small commands.
fn build_tcp_settings() -> TcpSettings {
    TcpSettings::default().set_nodelay(true)
}

/// Returns `None` unless `address` has a TLS scheme.
fn read_tls_certificates(address: &Address) -> Result<Option<TlsCertificates>> {
    if !address.is_tls {
        return Ok(None);
    }
    let certificates = address.read_certificates()?;
    let client_tls = certificates.client_identity.map(|identity| ClientTlsConfig {
        client_cert: identity.certificate,
        client_key: identity.key,
    });
    Ok(Some(TlsCertificates { client_tls, root_cert: certificates.ca_certificate.map(Into::into) }))
}
