//! Checks the queues of submitted and rejected AMQP messages.

use runtree_core::Code;

use super::report::{Report, Severity};
use crate::client::Client;

/// The name of this check in the JSON output.
const CHECK: &str = "intake";

pub(super) async fn check_ingress(report: &mut Report, client: &Client) {
    let result = client.inspect().count_ingress_messages().await;
    let fix = match &result {
        Err(error) if error.code() == Code::QuotaExceeded => {
            "raise the quota, or delete unused queues"
        }
        _ => {
            "grant the user configure, write and read permissions on the namespace's exchanges \
             and queues"
        }
    };
    // The embedded store has no ingress queues.
    let Some(counts) = report.record_error(CHECK, result, fix).flatten() else { return };
    if !counts.has_signal_queue {
        let detail = format!(
            "RabbitMQ does not allow the queue `{}.signal`, so signals cannot arrive over AMQP",
            client.settings().namespace
        );
        let fix = "grant the user configure, write and read permissions on that name, or raise the queue quota";
        report.add_issue(CHECK, Severity::Warning, detail, fix);
    }
    if counts.rejected_count > 0 {
        let fix =
            "list the reasons with `runtree rejected list`, then retry or remove the messages";
        report.add_issue(
            CHECK,
            Severity::Warning,
            format_args!("{} rejected", counts.rejected_count),
            fix,
        );
    }
    let detail = format!("{} published and not yet consumed", counts.submitted_count);
    let has_no_workers = client.workers().await.is_ok_and(|workers| workers.is_empty());
    if has_no_workers && counts.submitted_count > 0 {
        report.add_issue(CHECK, Severity::Warning, detail, "start a coordinator or a worker");
    } else {
        report.add_ok(CHECK, detail);
    }
}
