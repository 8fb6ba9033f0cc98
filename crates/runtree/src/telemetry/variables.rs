//! Reads the `OTEL_*` variables. As the specification requires, an empty variable counts as unset,
//! enum values are case-insensitive, and an unsupported value causes only a warning.

use std::time::Duration;

use opentelemetry_otlp::{Compression, OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT, Protocol};
use opentelemetry_sdk::trace::Sampler;
use runtree_core::{Code, Problem};
use url::Url;

/// A configured timeout of 0 means no limit, which the exporter cannot express.
const UNLIMITED_TIMEOUT: Duration = Duration::from_hours(24);

pub(super) fn read_variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// Returns the name and value of each variable that is set for the exporter `option`, in order of
/// precedence.
pub(super) fn read_otlp_variables(option: &str) -> impl Iterator<Item = (String, String)> + use<> {
    let names = ["TRACES_", ""].map(|signal| format!("OTEL_EXPORTER_OTLP_{signal}{option}"));
    names.into_iter().filter_map(|name| read_variable(&name).map(|value| (name, value)))
}

/// The configuration of the OTLP exporter.
pub(super) struct ExportConfig {
    pub protocol: Protocol,
    /// For HTTP, it includes the path.
    pub endpoint: Url,
    pub compression: Option<Compression>,
    pub timeout: Duration,
}

/// Reads the variables, and collects a warning for each value that it ignores.
#[derive(Default)]
pub(super) struct VariableReader {
    pub warnings: Vec<String>,
}

impl VariableReader {
    /// Returns `None` if tracing is disabled. Fails for an invalid endpoint, which has no safe
    /// default.
    pub fn read_export_config(&mut self) -> Result<Option<ExportConfig>, Problem> {
        let disabled =
            read_variable("OTEL_SDK_DISABLED").map(|value| ("OTEL_SDK_DISABLED".into(), value));
        if self.parse_flag(disabled) {
            return Ok(None);
        }
        let endpoint = read_otlp_variables("ENDPOINT").next();
        if !self.is_otlp_selected().unwrap_or(endpoint.is_some()) {
            return Ok(None);
        }
        let protocol = self.read_protocol();
        let parse_compression = |value: &str| match value {
            "gzip" => Some(Some(Compression::Gzip)),
            "none" => Some(None),
            _ => None,
        };
        let compression =
            self.parse_first(read_otlp_variables("COMPRESSION"), "gzip or none", parse_compression);
        let timeout_ms =
            self.parse_first(read_otlp_variables("TIMEOUT"), "milliseconds", |value| {
                value.parse().ok()
            });
        Ok(Some(ExportConfig {
            protocol,
            endpoint: self.parse_endpoint(endpoint, protocol)?,
            compression: compression.flatten(),
            timeout: match timeout_ms {
                Some(0) => UNLIMITED_TIMEOUT,
                Some(timeout_ms) => Duration::from_millis(timeout_ms),
                None => OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT,
            },
        }))
    }

    /// Returns the first value that `parse` accepts after conversion to lower case.
    fn parse_first<T>(
        &mut self,
        variables: impl IntoIterator<Item = (String, String)>,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Option<T> {
        variables.into_iter().find_map(|(name, value)| {
            let parsed = parse(&value.to_lowercase());
            if parsed.is_none() {
                self.warnings.push(format!("{name}: ignoring {value:?}; expected {expected}"));
            }
            parsed
        })
    }

    fn parse_flag(&mut self, variables: impl IntoIterator<Item = (String, String)>) -> bool {
        self.parse_first(variables, "true or false", |value| value.parse().ok()).unwrap_or(false)
    }

    /// Returns whether `OTEL_TRACES_EXPORTER` lists `otlp`, or `None` if it lists neither `otlp`
    /// nor `none`.
    fn is_otlp_selected(&mut self) -> Option<bool> {
        const NAME: &str = "OTEL_TRACES_EXPORTER";
        let list = read_variable(NAME)?;
        let entries = list.split(',').map(str::trim).filter(|entry| !entry.is_empty());
        let parse = |entry: &str| matches!(entry, "otlp" | "none").then_some(entry == "otlp");
        entries
            .filter_map(|entry| {
                self.parse_first([(NAME.into(), entry.into())], "otlp or none", parse)
            })
            .max()
    }

    fn read_protocol(&mut self) -> Protocol {
        for (name, value) in read_otlp_variables("PROTOCOL") {
            // This still selects HTTP, where a collector accepts both encodings at one endpoint.
            if value.eq_ignore_ascii_case("http/json") {
                self.warnings
                    .push(format!("{name}: {value} is not supported; using http/protobuf"));
                break;
            }
            let parse = |value: &str| match value {
                "grpc" => Some(Protocol::Grpc),
                "http/protobuf" => Some(Protocol::HttpBinary),
                _ => None,
            };
            if let Some(protocol) =
                self.parse_first([(name, value)], "http/protobuf or grpc", parse)
            {
                return protocol;
            }
        }
        Protocol::HttpBinary
    }

    fn parse_endpoint(
        &mut self,
        variable: Option<(String, String)>,
        protocol: Protocol,
    ) -> Result<Url, Problem> {
        let is_grpc = protocol == Protocol::Grpc;
        let default_url = if is_grpc { "http://localhost:4317" } else { "http://localhost:4318" };
        let (name, mut text) = variable.unwrap_or_else(|| (String::new(), default_url.into()));
        if is_grpc && !text.contains("://") {
            let is_insecure = self.parse_flag(read_otlp_variables("INSECURE"));
            text.insert_str(0, if is_insecure { "http://" } else { "https://" });
        }
        let url = Url::parse(&text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        // The value is not printed, since it may contain a password.
        let mut url = url.ok_or_else(|| {
            Code::InvalidSetting.with_message(format!("{name} must be a URL such as {default_url}"))
        })?;
        if !is_grpc && !name.contains("_TRACES_") {
            url.set_path(&format!("{}/v1/traces", url.path().trim_end_matches('/')));
        }
        Ok(url)
    }
}

/// Reads `OTEL_TRACES_SAMPLER` case-insensitively, which the SDK does not. `None` leaves the
/// variable to the SDK, which warns if it is invalid.
pub(super) fn read_sampler() -> Option<Sampler> {
    let name = read_variable("OTEL_TRACES_SAMPLER")
        .unwrap_or("parentbased_always_on".into())
        .to_lowercase();
    let root_name = name.strip_prefix("parentbased_");
    let sampler = match root_name.unwrap_or(&name) {
        "always_on" => Sampler::AlwaysOn,
        "always_off" => Sampler::AlwaysOff,
        "traceidratio" => {
            Sampler::TraceIdRatioBased(read_variable("OTEL_TRACES_SAMPLER_ARG")?.parse().ok()?)
        }
        _ => return None,
    };
    Some(if root_name.is_some() { Sampler::ParentBased(Box::new(sampler)) } else { sampler })
}
