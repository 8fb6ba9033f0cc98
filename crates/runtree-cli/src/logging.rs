//! The process's log, which goes to stderr, and its trace exporter.

use std::fmt::{self, Write};

use runtree::telemetry::Telemetry;
use serde_json::{Map, Value};
use tracing::{Event, Subscriber, field::Field};
use tracing_subscriber::{
    EnvFilter, Layer,
    field::RecordFields,
    fmt::{
        FmtContext, FormatEvent, FormatFields, FormattedFields,
        format::{JsonFields, Writer},
    },
    layer::SubscriberExt,
    registry::LookupSpan,
    util::SubscriberInitExt,
};

use crate::{
    escape::{escape_json, escape_text},
    output,
};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum LogFormat {
    // An empty environment variable counts as unset.
    #[value(alias = "")]
    Text,
    Json,
}

/// Installs the global subscriber, which logs at `default_level` unless `RUST_LOG` is set. If
/// `may_export_traces`, it also starts the trace exporter, which runs until the result is dropped.
pub(crate) fn initialize_logging(
    default_level: &str,
    format: LogFormat,
    may_export_traces: bool,
) -> Option<Telemetry> {
    // The global subscriber needs the exporter, so a temporary one logs the exporter's warnings.
    let telemetry = if may_export_traces {
        tracing::subscriber::with_default(build_subscriber(default_level, format), start_exporter)
    } else {
        None
    };
    let subscriber = build_subscriber(default_level, format);
    // This fails if the binary has already installed a subscriber, which then stays in effect.
    let _ = match &telemetry {
        Some(telemetry) => subscriber.with(telemetry.layer()).try_init(),
        None => subscriber.try_init(),
    };
    install_escaping_panic_hook();
    telemetry
}

fn start_exporter() -> Option<Telemetry> {
    match Telemetry::from_env() {
        Ok(telemetry) => telemetry,
        Err(error) => {
            tracing::warn!("traces are off: {error}");
            None
        }
    }
}

fn build_subscriber(
    default_level: &str,
    format: LogFormat,
) -> impl Subscriber + for<'a> LookupSpan<'a> + use<> {
    let directives = std::env::var("RUST_LOG").unwrap_or_else(|_| default_level.to_owned());
    // `runtree_engine::trace` stays enabled so that an attempt's span adds its ids to events of any
    // level. The disabled libraries log whole frames and headers, which contain passwords.
    let filter = EnvFilter::new(format!(
        "{directives},runtree_engine::trace=info,lapin=off,amq_protocol=off,amq_protocol_tcp=off,\
         h2=off,hyper_util=off,reqwest=off,opentelemetry_sdk=warn"
    ));
    let layer = tracing_subscriber::fmt::layer().with_target(false).with_writer(std::io::stderr);
    let layer = match format {
        LogFormat::Text => {
            layer.with_ansi(console::colors_enabled_stderr()).fmt_fields(TextFieldFormatter).boxed()
        }
        LogFormat::Json => {
            layer.fmt_fields(JsonFields::new()).event_format(JsonEventFormatter).boxed()
        }
    };
    tracing_subscriber::registry().with(layer.with_filter(filter))
}

/// An activity's panic message may quote its input, and the default hook prints it unescaped.
fn install_escaping_panic_hook() {
    let previous_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic_info| {
        let message = panic_info.payload_as_str().unwrap_or_default();
        let is_safe = message.split('\n').all(|line| escape_text(line) == line);
        if is_safe {
            previous_hook(panic_info);
        } else {
            output::print_notice(escape_text(&panic_info.to_string()));
        }
    }));
}

/// Whether the field `name` only configures the trace exporter, and is omitted from the log.
fn is_exporter_field(name: &str) -> bool {
    name.starts_with("otel.")
}

/// Writes fields as `name=value` pairs. It escapes control characters, so that a value cannot forge
/// a log line.
struct TextFieldFormatter;

impl<'a> FormatFields<'a> for TextFieldFormatter {
    fn format_fields<R: RecordFields>(&self, mut writer: Writer<'a>, fields: R) -> fmt::Result {
        let mut separator = "";
        let mut result = Ok(());
        fields.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            if result.is_ok() && !is_exporter_field(field.name()) {
                result = write_field(&mut writer, separator, field.name(), value);
                separator = " ";
            }
        });
        result
    }
}

fn write_field(
    writer: &mut Writer,
    separator: &str,
    name: &str,
    value: &dyn fmt::Debug,
) -> fmt::Result {
    writer.write_str(separator)?;
    if name != "message" {
        writer.write_str(name)?;
        writer.write_str("=")?;
    }
    write!(EscapingWriter(writer), "{value:?}")
}

/// Applies [`escape_text`] to everything that is written to it.
struct EscapingWriter<W>(W);

impl<W: Write> Write for EscapingWriter<W> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.write_str(&escape_text(text))
    }
}

/// Writes each event as one flat JSON object that includes the fields of its enclosing spans.
struct JsonEventFormatter;

impl<S: Subscriber + for<'a> LookupSpan<'a>> FormatEvent<S, JsonFields> for JsonEventFormatter {
    fn format_event(
        &self,
        context: &FmtContext<S, JsonFields>,
        mut writer: Writer,
        event: &Event,
    ) -> fmt::Result {
        let mut object = Map::new();
        if let Some(scope) = context.event_scope() {
            for span in scope.from_root() {
                if let Some(span_fields) = span.extensions().get::<FormattedFields<JsonFields>>() {
                    merge_fields(&mut object, span_fields);
                }
            }
        }
        let mut event_fields = String::new();
        context.field_format().format_fields(Writer::new(&mut event_fields), event)?;
        merge_fields(&mut object, &event_fields);
        object.retain(|name, _| !is_exporter_field(name));
        object.insert("time".into(), format!("{:.6}", jiff::Timestamp::now()).into());
        object.insert("level".into(), event.metadata().level().as_str().to_lowercase().into());
        writeln!(writer, "{}", escape_json(&Value::Object(object).to_string()))
    }
}

/// Adds the members of the JSON object `fields_json` to `object`, replacing existing ones.
fn merge_fields(object: &mut Map<String, Value>, fields_json: &str) {
    object.extend(serde_json::from_str::<Map<_, _>>(fields_json).unwrap_or_default());
}
