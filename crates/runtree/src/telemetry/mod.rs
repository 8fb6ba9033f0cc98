//! Exports traces over OTLP, configured by the standard `OTEL_*` environment variables.
//!
//! `runtree_cli::main` sets this up. A program with its own `main` does it as follows:
//!
//! ```
//! use runtree::telemetry::Telemetry;
//! use tracing_subscriber::prelude::*;
//!
//! // The temporary subscriber prints any warnings about the variables.
//! let console = tracing_subscriber::fmt().finish();
//! let telemetry = tracing::subscriber::with_default(console, Telemetry::from_env)?;
//! tracing_subscriber::registry().with(telemetry.as_ref().map(Telemetry::layer)).init();
//! // Run the program here. Dropping `telemetry` flushes the remaining spans.
//! # Ok::<(), runtree::Problem>(())
//! ```

mod collector;
mod tls;
mod variables;

use std::{
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use opentelemetry::trace::{SpanId, TraceId, TracerProvider};
use opentelemetry_sdk::{
    Resource,
    error::OTelSdkResult,
    trace::{
        BatchConfigBuilder, BatchSpanProcessor, IdGenerator, RandomIdGenerator, SdkTracerProvider,
        SpanData, SpanExporter,
    },
};
use parking_lot::Mutex;
use runtree_core::{Problem, Trace};
use runtree_engine::{error_log::ErrorLogThrottle, trace};
use tracing::{Level, Subscriber, subscriber::NoSubscriber};
use tracing_subscriber::{
    Layer,
    filter::{LevelFilter, Targets},
    registry::LookupSpan,
};

pub(crate) use self::collector::{CollectorProbe, probe_collector};
use self::{
    collector::{Collector, make_export_error},
    variables::{VariableReader, read_sampler, read_variable},
};

/// A fan-out of 10,000 children creates three spans for each, faster than a collector accepts them.
const MAX_QUEUED_SPANS: usize = 65_536;
/// Shorter than the SDK's default of 5 s, so that traces appear promptly.
const BATCH_DELAY: Duration = Duration::from_secs(1);
/// During shutdown, the maximum time since the last successful export. It keeps an unreachable
/// collector from delaying the exit.
const FLUSH_IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// The maximum total duration of the final flush.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

/// A guard that exports this process's traces.
///
/// Dropping it flushes the remaining spans. The flush takes at most 5 s, and is abandoned if the
/// collector does not respond for 1 s.
#[must_use = "the export stops when this is dropped"]
pub struct Telemetry {
    provider: SdkTracerProvider,
    last_export_at: Arc<Mutex<Instant>>,
    _collector: Collector,
}

impl Telemetry {
    /// Installs OpenTelemetry's global tracer provider, if an OTLP endpoint is set or
    /// `OTEL_TRACES_EXPORTER` lists `otlp`. Returns `None` if tracing is disabled.
    ///
    /// # Errors
    /// Fails if the endpoint or a certificate file is invalid. Any other unsupported value is
    /// ignored, with a warning to the current `tracing` subscriber.
    pub fn from_env() -> Result<Option<Self>, Problem> {
        let mut reader = VariableReader::default();
        let config = reader.read_export_config();
        for warning in &reader.warnings {
            tracing::warn!("{warning}");
        }
        let Some(config) = config? else { return Ok(None) };
        let (collector, inner) = Collector::build(config)?;
        let last_export_at = Arc::new(Mutex::new(Instant::now()));
        let exporter = Exporter {
            inner,
            last_export_at: last_export_at.clone(),
            error_log: ErrorLogThrottle::default(),
        };
        let mut batch_config = BatchConfigBuilder::default();
        if read_variable("OTEL_BSP_MAX_QUEUE_SIZE").is_none() {
            batch_config = batch_config.with_max_queue_size(MAX_QUEUED_SPANS);
        }
        if read_variable("OTEL_BSP_SCHEDULE_DELAY").is_none() {
            batch_config = batch_config.with_scheduled_delay(BATCH_DELAY);
        }
        let has_service_name = read_variable("OTEL_SERVICE_NAME").is_some()
            || read_variable("OTEL_RESOURCE_ATTRIBUTES")
                .is_some_and(|attributes| attributes.contains("service.name="));
        let resource = Resource::builder();
        let resource =
            if has_service_name { resource } else { resource.with_service_name("runtree") };
        let builder = match read_sampler() {
            // The builder reads the variable too, and would warn about a valid one in upper case.
            Some(sampler) => {
                tracing::subscriber::with_default(NoSubscriber::new(), SdkTracerProvider::builder)
                    .with_sampler(sampler)
            }
            None => SdkTracerProvider::builder(),
        };
        let provider = builder
            .with_span_processor(BatchSpanProcessor::new(exporter, batch_config.build()))
            .with_id_generator(PresetIdGenerator::default())
            .with_resource(resource.build())
            .build();
        opentelemetry::global::set_tracer_provider(provider.clone());
        Ok(Some(Self { provider, last_export_at, _collector: collector }))
    }

    /// Returns a layer that exports `tracing` spans of level `INFO` and above, including the spans
    /// of runtree's attempts.
    pub fn layer<S: Subscriber + for<'a> LookupSpan<'a>>(&self) -> impl Layer<S> + use<S> {
        let filter =
            Targets::new().with_default(Level::INFO).with_target("lapin", LevelFilter::OFF);
        tracing_opentelemetry::layer()
            .with_tracer(self.provider.tracer("runtree"))
            .with_location(false)
            .with_target(false)
            .with_threads(false)
            .with_tracked_inactivity(false)
            .with_filter(filter)
    }
}

impl Drop for Telemetry {
    fn drop(&mut self) {
        let provider = self.provider.clone();
        let (result_sender, result_receiver) = mpsc::channel();
        *self.last_export_at.lock() = Instant::now();
        std::thread::spawn(move || {
            result_sender.send(provider.shutdown_with_timeout(FLUSH_TIMEOUT))
        });
        loop {
            let remaining = FLUSH_IDLE_TIMEOUT.saturating_sub(self.last_export_at.lock().elapsed());
            if remaining.is_zero() || result_receiver.recv_timeout(remaining).is_ok() {
                return;
            }
        }
    }
}

/// Makes the runs that this thread submits continue the trace in the environment variables
/// `TRACEPARENT` and `TRACESTATE`, until the returned guard is dropped. It works whether or not
/// this process exports traces.
///
/// Returns `None` if `TRACEPARENT` is unset or invalid.
pub fn continue_from_env() -> Option<impl Drop> {
    let trace = Trace::parse(
        &read_variable("TRACEPARENT")?,
        &read_variable("TRACESTATE").unwrap_or_default(),
    )?;
    Some(trace::build_parent_context(Some(&trace)).attach())
}

/// Records the time of each successful export, and logs consecutive failures only once.
struct Exporter {
    inner: opentelemetry_otlp::SpanExporter,
    last_export_at: Arc<Mutex<Instant>>,
    error_log: ErrorLogThrottle,
}

impl std::fmt::Debug for Exporter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Exporter")
    }
}

impl SpanExporter for Exporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let result = self.inner.export(batch).await.map_err(make_export_error);
        if result.is_ok() {
            *self.last_export_at.lock() = Instant::now();
        }
        self.error_log.log_result("exporting traces", &result);
        Ok(())
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.inner.set_resource(resource);
    }
}

/// Generates random ids, unless [`trace::REQUESTED_SPAN_IDS`] specifies them.
#[derive(Debug, Default)]
struct PresetIdGenerator(RandomIdGenerator);

impl IdGenerator for PresetIdGenerator {
    fn new_trace_id(&self) -> TraceId {
        trace::REQUESTED_SPAN_IDS.get().map_or_else(|| self.0.new_trace_id(), |(id, _)| id.into())
    }

    fn new_span_id(&self) -> SpanId {
        trace::REQUESTED_SPAN_IDS.get().map_or_else(|| self.0.new_span_id(), |(_, id)| id.into())
    }
}
