//! Builds the OTLP exporter, and checks that its collector accepts spans.

use std::sync::mpsc;

use opentelemetry_otlp::{
    Protocol, SpanExporter, WithExportConfig, WithHttpConfig, WithTonicConfig,
};
use opentelemetry_sdk::trace::SpanExporter as _;
use runtree_core::{Code, Problem};
use tokio::runtime::{Builder, Runtime};

use super::{
    FLUSH_TIMEOUT,
    tls::TlsFiles,
    variables::{ExportConfig, VariableReader},
};

/// The resources of the connection to the collector. It must outlive the exporter.
pub(super) struct Collector {
    host: String,
    /// A dedicated runtime for gRPC, so that spans are sent even if the program's runtime is busy
    /// or has shut down.
    runtime: Option<Runtime>,
}

impl Collector {
    /// Builds the exporter, which connects at its first export.
    pub fn build(config: ExportConfig) -> Result<(Self, SpanExporter), Problem> {
        let ExportConfig { protocol, endpoint, compression, timeout } = config;
        #[allow(deprecated, reason = "the other provider is a large C build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let tls_files = (endpoint.scheme() == "https").then(TlsFiles::read).transpose()?;
        let host = endpoint[url::Position::BeforeHost..url::Position::AfterPort].to_owned();
        let mut collector = Self { host, runtime: None };
        let exporter = if protocol == Protocol::Grpc {
            let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build();
            let _context = collector.runtime.insert(runtime.map_err(make_build_error)?).enter();
            let mut builder = SpanExporter::builder().with_tonic();
            if let Some(files) = tls_files {
                builder = builder.with_tls_config(files.into_grpc_config());
            }
            if let Some(compression) = compression {
                builder = builder.with_compression(compression);
            }
            builder.with_protocol(protocol).with_endpoint(endpoint).with_timeout(timeout).build()
        } else {
            let client = tls_files.unwrap_or_default().into_http_client(timeout);
            let mut builder = SpanExporter::builder()
                .with_http()
                .with_http_client(client.map_err(make_build_error)?);
            if let Some(compression) = compression {
                builder = builder.with_compression(compression);
            }
            builder.with_protocol(protocol).with_endpoint(endpoint).with_timeout(timeout).build()
        };
        Ok((collector, exporter.map_err(make_build_error)?))
    }
}

impl Drop for Collector {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

/// The result of [`probe_collector`].
pub(crate) struct CollectorProbe {
    /// One warning for each ignored `OTEL_*` value.
    pub warnings: Vec<String>,
    /// The host and port of the collector, or `None` if tracing is disabled.
    pub host: Result<Option<String>, Problem>,
}

/// Reads the `OTEL_*` variables and sends an empty export to the collector. It blocks.
pub(crate) fn probe_collector() -> CollectorProbe {
    let mut reader = VariableReader::default();
    let host = match reader.read_export_config() {
        Ok(Some(config)) => send_empty_export(config).map(Some),
        Ok(None) => Ok(None),
        Err(error) => Err(error),
    };
    CollectorProbe { warnings: reader.warnings, host }
}

fn send_empty_export(config: ExportConfig) -> Result<String, Problem> {
    let (collector, exporter) = Collector::build(config)?;
    let host = collector.host.clone();
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        sender.send(futures_executor::block_on(exporter.export(Vec::new())))
    });
    match receiver.recv_timeout(FLUSH_TIMEOUT) {
        Ok(Ok(())) => Ok(host),
        Ok(Err(error)) => Err(make_export_error(error).with_context(host)),
        Err(_) => {
            Err(make_export_error(format!("no response within {FLUSH_TIMEOUT:?}"))
                .with_context(host))
        }
    }
}

/// Removes URLs and the collector's response from `error`, because either may contain a secret.
fn redact_secrets(error: impl ToString) -> String {
    let text = error.to_string();
    let words = text.split_whitespace().filter(|word| !word.contains("://"));
    words.take_while(|word| !word.starts_with("Response")).collect::<Vec<_>>().join(" ")
}

fn make_build_error(error: impl ToString) -> Problem {
    Code::InvalidSetting.with_message(format!("cannot export traces: {}", redact_secrets(error)))
}

pub(super) fn make_export_error(error: impl ToString) -> Problem {
    Code::Unreachable
        .with_message(format!("the collector does not accept spans: {}", redact_secrets(error)))
}
