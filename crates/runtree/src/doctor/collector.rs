//! Checks the `OTEL_*` variables, and that the trace collector accepts spans.

use super::report::{Report, Severity};
use crate::telemetry::{CollectorProbe, probe_collector};

const CHECK: &str = "collector";

pub(super) async fn check_collector(report: &mut Report) {
    let Ok(CollectorProbe { warnings, host }) = tokio::task::spawn_blocking(probe_collector).await
    else {
        return;
    };
    for warning in warnings {
        report.add_issue(CHECK, Severity::Warning, warning, "correct or unset the variable");
    }
    let fix = "start the collector, and check OTEL_EXPORTER_OTLP_ENDPOINT: port 4318 is for \
               http/protobuf, and 4317 needs OTEL_EXPORTER_OTLP_PROTOCOL=grpc";
    let Some(host) = report.record_error(CHECK, host, fix) else { return };
    match host {
        Some(host) => report.add_ok(CHECK, format_args!("{host} accepts spans")),
        None => {
            report.add_ok(CHECK, "traces are off; set OTEL_EXPORTER_OTLP_ENDPOINT to enable them")
        }
    }
}
