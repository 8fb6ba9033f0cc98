//! Discovers the primary through Sentinel.
//!
//! The redis crate's Sentinel client is not used. It sends `SENTINEL MASTERS` and `ROLE`, whereas a
//! Sentinel user here needs only `+sentinel|get-master-addr-by-name`, and it has no fallback from
//! the primary's credentials to none.

use runtree_core::Code;
use url::Url;

use super::{client::connect_to_node, errors::map_error, url_options::get_sentinel_credentials};
use crate::{Result, address::Address};

const DEFAULT_SENTINEL_PORT: u16 = 26_379;

/// Returns the URL of the primary that the Sentinel at `url` reports. The path of `url` is
/// `/PRIMARY_NAME/DATABASE`.
pub(super) async fn resolve_primary_url(address: &Address, url: &Url) -> Result<Url> {
    let path = url.path().trim_matches('/');
    let (primary_name, database) = path.split_once('/').unwrap_or((path, ""));
    let (host, port) = match query_with_credential_fallback(address, url, primary_name).await {
        Ok(Some(host_and_port)) => host_and_port,
        Ok(None) => {
            let description = format_args!("monitors no primary named {primary_name:?}");
            return Err(address.server.build_error(Code::InvalidSetting, description));
        }
        Err(error) if error.code() == Code::Denied => {
            return Err(error.with_context(
                "cannot query Sentinel (check sentinel_username and sentinel_password)",
            ));
        }
        Err(error) => return Err(error),
    };

    let is_ipv6 = host.contains(':');
    let host = if is_ipv6 { format!("[{host}]") } else { host };
    let mut primary_url = url.clone();
    let _ = primary_url.set_host(Some(&host));
    let _ = primary_url.set_port(Some(port));
    primary_url.set_path(database);
    Ok(primary_url)
}

/// Uses the Sentinels' own credentials if `url` has them. Otherwise it tries the primary's
/// credentials and then none, because Sentinels often have no password when the primary has one.
async fn query_with_credential_fallback(
    address: &Address,
    url: &Url,
    primary_name: &str,
) -> Result<Option<(String, u16)>> {
    let mut sentinel_url = url.clone();
    let _ = sentinel_url.set_port(url.port().or(Some(DEFAULT_SENTINEL_PORT)));
    sentinel_url.set_path("");
    if let Some((username, password)) = get_sentinel_credentials(url) {
        set_credentials(&mut sentinel_url, username, password);
        return query_primary_address(address, &sentinel_url, primary_name).await;
    }

    let first_error = match query_primary_address(address, &sentinel_url, primary_name).await {
        Err(error) if error.code() == Code::Denied => error,
        result => return result,
    };
    set_credentials(&mut sentinel_url, "", None);
    match query_primary_address(address, &sentinel_url, primary_name).await {
        Err(error) if error.code() == Code::Denied => Err(first_error),
        result => result,
    }
}

/// Returns the host and port of the primary, or `None` if the Sentinel does not monitor it.
async fn query_primary_address(
    address: &Address,
    sentinel_url: &Url,
    primary_name: &str,
) -> Result<Option<(String, u16)>> {
    let (_, mut connection) = connect_to_node(address, sentinel_url).await?;
    let mut command = redis::cmd("SENTINEL");
    command.arg("GET-MASTER-ADDR-BY-NAME").arg(primary_name);
    command.query_async(&mut connection).await.map_err(|error| map_error(&address.server, error))
}

fn set_credentials(url: &mut Url, username: &str, password: Option<&str>) {
    // The setters fail only if `url` has no host, which connecting then reports.
    let _ = url.set_username(username);
    let _ = url.set_password(password);
}
