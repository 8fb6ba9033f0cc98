//! A server URL, which may list several hosts and name TLS files.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use runtree_core::Code;
use url::Url;

use crate::{Result, error::build_url_error, server::Server};

const CA_FILE_PARAMETER: &str = "cacertfile";
const CERTIFICATE_FILE_PARAMETER: &str = "certfile";
const KEY_FILE_PARAMETER: &str = "keyfile";
/// The query parameters whose values are paths of PEM files.
pub(crate) const TLS_FILE_PARAMETERS: [&str; 3] =
    [CA_FILE_PARAMETER, CERTIFICATE_FILE_PARAMETER, KEY_FILE_PARAMETER];

/// The delay between connection attempts to successive hosts. A healthy host normally connects
/// within it, so the other hosts are not contacted.
const CONNECT_STAGGER: Duration = Duration::from_millis(200);

pub(crate) struct Address {
    pub server: Server,
    /// One URL per host, without the [`TLS_FILE_PARAMETERS`].
    pub urls: Vec<Url>,
    pub is_tls: bool,
    tls_paths: TlsPaths,
    has_connected: AtomicBool,
}

/// The values of the [`TLS_FILE_PARAMETERS`].
struct TlsPaths {
    ca_certificate: Option<String>,
    client_certificate: Option<String>,
    client_key: Option<String>,
}

/// The contents of the TLS files, in PEM format.
pub(crate) struct Certificates {
    pub ca_certificate: Option<String>,
    pub client_identity: Option<ClientIdentity>,
}

pub(crate) struct ClientIdentity {
    pub certificate: Vec<u8>,
    pub key: Vec<u8>,
}

impl Address {
    /// Parses `url_text`, whose scheme must be one of `schemes`, and checks that its TLS files can
    /// be read. `product_name` is used in error messages.
    pub fn parse(product_name: &str, url_text: &str, schemes: &[&str]) -> Result<Self> {
        let build_error = |cause: &str| build_url_error(product_name, cause);
        let (scheme, after_scheme) = url_text.split_once("://").unwrap_or_default();
        if !schemes.contains(&scheme.to_ascii_lowercase().as_str()) {
            return Err(build_error(&format!("it must begin with {}://", schemes.join(":// or "))));
        }
        let authority_end = after_scheme.find(['/', '?', '#']).unwrap_or(after_scheme.len());
        let (authority, path_and_query) = after_scheme.split_at(authority_end);
        // An unescaped `/`, `?` or `#` in a password ends the authority before the `@`.
        if path_and_query.contains('@') {
            return Err(build_error("it has an `@` after its host"));
        }
        let hosts_start = authority.rfind('@').map_or(0, |index| index + 1);
        let (user_info, hosts) = authority.split_at(hosts_start);
        let mut urls = Vec::new();
        for host in hosts.split(',') {
            let url = Url::parse(&format!("{scheme}://{user_info}{}{path_and_query}", host.trim()));
            urls.push(url.map_err(|error| build_url_error(product_name, error))?);
        }

        let tls_paths = TlsPaths::from_url(&urls[0]);
        let is_tls = urls[0].scheme().starts_with("rediss") || urls[0].scheme() == "amqps";
        if !tls_paths.is_empty() {
            if !is_tls {
                return Err(build_error(
                    "cacertfile, certfile and keyfile require a TLS scheme (rediss or amqps)",
                ));
            }
            if tls_paths.client_certificate.is_some() != tls_paths.client_key.is_some() {
                return Err(build_error("certfile and keyfile must be set together"));
            }
            for url in &mut urls {
                remove_tls_file_parameters(url);
            }
        }
        if is_tls {
            // This fails, harmlessly, if the application has already installed a provider.
            #[allow(deprecated, reason = "the other provider is a large C build")]
            let _ = rustls::crypto::ring::default_provider().install_default();
        }

        let server = Server::new(format!("{product_name} at {hosts}{}", urls[0].path()));
        let address = Self { server, urls, is_tls, tls_paths, has_connected: false.into() };
        address.read_certificates()?;
        Ok(address)
    }

    /// Called for each new connection, so that renewed certificates need no restart.
    pub fn read_certificates(&self) -> Result<Certificates> {
        let paths = &self.tls_paths;
        let certificate = self.read_pem(CERTIFICATE_FILE_PARAMETER, &paths.client_certificate)?;
        let key = self.read_pem(KEY_FILE_PARAMETER, &paths.client_key)?;
        let ca_certificate = self.read_pem(CA_FILE_PARAMETER, &paths.ca_certificate)?;
        let client_identity = certificate.zip(key).map(|(certificate, key)| ClientIdentity {
            certificate: certificate.into(),
            key: key.into(),
        });
        Ok(Certificates { ca_certificate, client_identity })
    }

    fn read_pem(&self, parameter_name: &str, path: &Option<String>) -> Result<Option<String>> {
        let Some(path) = path else { return Ok(None) };
        let cause = match std::fs::read_to_string(path) {
            Ok(text) if text.contains("-----BEGIN") => return Ok(Some(text)),
            Ok(_) => "it is not PEM".to_owned(),
            Err(error) => error.to_string(),
        };
        let description = format_args!("has an unusable {parameter_name} {path}: {cause}");
        Err(self.server.build_error(Code::InvalidSetting, description))
    }

    /// Races staggered connection attempts, as in Happy Eyeballs (RFC 8305), starting from a random
    /// host. Returns the first connection that succeeds.
    ///
    /// If all fail before any connection has ever succeeded, a permanent error such as a wrong
    /// password is preferred, because it is more informative than an unreachable host. Afterwards a
    /// transient error is preferred: the unreachable host may be the one that was in use, and an
    /// outage must not be reported as a configuration error.
    pub async fn connect_to_any_host<'a, T, F: Future<Output = Result<T>>>(
        &'a self,
        connect: impl Fn(&'a Url) -> F,
    ) -> Result<T> {
        let host_count = self.urls.len();
        let first_index = fastrand::usize(..host_count);
        let mut attempts = FuturesUnordered::new();
        for offset in 0..host_count {
            let attempt = connect(&self.urls[(first_index + offset) % host_count]);
            attempts.push(async move {
                if offset > 0 {
                    tokio::time::sleep(CONNECT_STAGGER * offset as u32).await;
                }
                attempt.await
            });
        }

        let mut errors = Vec::new();
        while let Some(result) = attempts.next().await {
            match result {
                Ok(connection) => {
                    self.has_connected.store(true, Relaxed);
                    return Ok(connection);
                }
                Err(error) => errors.push(error),
            }
        }
        let prefers_transient = self.has_connected.load(Relaxed);
        let error_index = errors.iter().position(|error| error.is_transient() == prefers_transient);
        Err(errors.swap_remove(error_index.unwrap_or(0)))
    }
}

impl TlsPaths {
    fn from_url(url: &Url) -> Self {
        let find_value = |parameter_name: &str| {
            let (_, value) = url.query_pairs().find(|(name, _)| name == parameter_name)?;
            Some(value.into_owned())
        };
        Self {
            ca_certificate: find_value(CA_FILE_PARAMETER),
            client_certificate: find_value(CERTIFICATE_FILE_PARAMETER),
            client_key: find_value(KEY_FILE_PARAMETER),
        }
    }

    fn is_empty(&self) -> bool {
        self.ca_certificate.is_none()
            && self.client_certificate.is_none()
            && self.client_key.is_none()
    }
}

/// The other parameters are not decoded and re-encoded, because a `+` in a password is literal.
fn remove_tls_file_parameters(url: &mut Url) {
    let mut retained_pairs = Vec::new();
    for pair in url.query().unwrap_or_default().split('&') {
        let name = pair.split_once('=').map_or(pair, |(name, _)| name);
        if !TLS_FILE_PARAMETERS.contains(&name) {
            retained_pairs.push(pair);
        }
    }
    let query = retained_pairs.join("&");
    url.set_query(if query.is_empty() { None } else { Some(&query) });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn error_messages_contain_no_part_of_the_password() {
        for url in [
            "redis://user:s3cret@host:1/2",
            "redis://user:s3cret,x@one,two:2",
            "redis://user:12/s3cret@host",
            "redis://user:s3cret#1@host",
            "redis://host?pass=s3cret",
            "user:s3cret@host",
        ] {
            let error = match Address::parse("Redis", url, &["redis"]) {
                Ok(address) => address.server.build_error(Code::Denied, ""),
                Err(error) => error,
            };
            let message = error.to_string();
            assert!(message.contains("Redis") && !message.contains("s3cret"), "{message}");
        }
    }

    #[test]
    fn each_host_url_has_the_credentials_path_and_query() {
        let address = Address::parse("", "amqp://u:p@a,[::1]:2/v?heartbeat=1", &["amqp"]).unwrap();
        let urls: Vec<_> = address.urls.iter().map(Url::as_str).collect();
        assert_eq!(urls, ["amqp://u:p@a/v?heartbeat=1", "amqp://u:p@[::1]:2/v?heartbeat=1"]);
    }
}
