//! The certificate variables of the OTLP exporter, which the SDK does not read.

use std::time::Duration;

use opentelemetry_otlp::tonic_types::transport::{Certificate, ClientTlsConfig, Identity};
use runtree_core::{Code, Problem};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};

use super::variables::read_otlp_variables;

/// The contents of the PEM files.
#[derive(Default)]
pub(super) struct TlsFiles {
    /// The certificate authority, which replaces the system's root certificates.
    authority: Option<Vec<u8>>,
    /// The client's certificate chain and its private key.
    identity: Option<(Vec<u8>, Vec<u8>)>,
}

/// Reads the file that the variable for `option` names, if that is set.
fn read_pem_file<T: PemObject>(option: &str, expected: &str) -> Result<Option<Vec<u8>>, Problem> {
    let Some((name, path)) = read_otlp_variables(option).next() else { return Ok(None) };
    // The value is not printed, since it may be the key itself instead of a path.
    let make_error = |cause: String| Code::InvalidSetting.with_message(format!("{name}: {cause}"));
    let pem = std::fs::read(path)
        .map_err(|error| make_error(format!("cannot read the file: {error}")))?;
    T::from_pem_slice(&pem).map_err(|_| make_error(format!("the file has no PEM {expected}")))?;
    Ok(Some(pem))
}

impl TlsFiles {
    pub fn read() -> Result<Self, Problem> {
        let authority = read_pem_file::<CertificateDer>("CERTIFICATE", "certificate")?;
        let certificate = read_pem_file::<CertificateDer>("CLIENT_CERTIFICATE", "certificate")?;
        let key = read_pem_file::<PrivateKeyDer>("CLIENT_KEY", "private key")?;
        if certificate.is_some() != key.is_some() {
            return Err(Code::InvalidSetting.with_message(
                "set both OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY, \
                 or neither",
            ));
        }
        Ok(Self { authority, identity: certificate.zip(key) })
    }

    pub fn into_grpc_config(self) -> ClientTlsConfig {
        let config = match self.authority {
            Some(pem) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        match self.identity {
            Some((certificate, key)) => config.identity(Identity::from_pem(certificate, key)),
            None => config,
        }
    }

    pub fn into_http_client(self, timeout: Duration) -> reqwest::Result<reqwest::blocking::Client> {
        let mut builder = reqwest::blocking::Client::builder().timeout(timeout);
        if let Some(pem) = self.authority {
            builder = builder.tls_certs_only(reqwest::Certificate::from_pem_bundle(&pem)?);
        }
        if let Some((certificate, key)) = self.identity {
            let pem = [certificate, key].join(&b'\n');
            builder = builder.identity(reqwest::Identity::from_pem(&pem)?);
        }
        // A blocking client cannot be built on a thread of an async runtime.
        let thread = std::thread::spawn(|| builder.build());
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}
