//! Checks the backlog, retention, triggers and inboxes of a namespace.

use bytesize::ByteSize;
use runtree_core::{retention::get_max_bytes, types::format_retention};

use super::report::{Report, Severity};
use crate::{
    client::Client,
    inspect::{Stall, StallCause},
};

const STORE_FIX: &str = "check the state store";

/// Runs the checks in order. Each returns `None` if it cannot read the state store, which skips
/// the remaining ones.
pub(super) async fn check_namespace(report: &mut Report, client: &Client) -> Option<()> {
    check_backlog(report, client).await?;
    check_retention(report, client).await?;
    check_triggers(report, client).await?;
    check_inboxes(report, client).await
}

async fn check_backlog(report: &mut Report, client: &Client) -> Option<()> {
    let inspector = client.inspect();
    let stalls = report.record_error("backlog", inspector.list_stalls().await, STORE_FIX)?;
    let deadlocks = report.record_error("backlog", inspector.list_deadlocks().await, STORE_FIX)?;
    if stalls.is_empty() && deadlocks.is_empty() {
        report.add_ok("backlog", "no runnable work is stalled");
    }
    for Stall { cause, detail, .. } in stalls {
        // `room` is the name of the capacity check in the JSON output.
        let check = if cause == StallCause::StoreFull { "room" } else { "backlog" };
        let level = if cause.is_delay() { Severity::Warning } else { Severity::Fault };
        report.add_issue(check, level, detail, cause.get_fix());
    }
    for deadlock in deadlocks {
        let fix = "one of these waits fails within seconds; change the order in which the \
                   activities wait";
        report.add_issue("backlog", Severity::Fault, deadlock.error, fix);
    }
    Some(())
}

async fn check_retention(report: &mut Report, client: &Client) -> Option<()> {
    let engine = &client.get_services().engine;
    let store_status =
        report.record_error("retention", engine.store.get_status().await, STORE_FIX)?;
    let settings = engine.namespace.get_stored_settings();
    let retained_bytes =
        report.record_error("retention", engine.reader.read_retained_bytes().await, STORE_FIX)?;
    let detail = format!(
        "ended runs use {} of max_bytes = {}; retention = {}, max_runs = {}",
        ByteSize(retained_bytes),
        ByteSize(get_max_bytes(settings, store_status.memory_usage)),
        format_retention(settings.get_retention_ms()),
        settings.get_max_runs()
    );
    report.add_ok("retention", detail);
    Some(())
}

async fn check_triggers(report: &mut Report, client: &Client) -> Option<()> {
    let triggers =
        report.record_error("triggers", client.inspect().list_triggers().await, STORE_FIX)?;
    for trigger in triggers {
        if let Some(reason) = trigger.error {
            let detail = format!("`{}` cannot fire: {reason}", trigger.name);
            let fix = "start a worker that registers the trigger's activity, or change the trigger";
            report.add_issue("triggers", Severity::Fault, detail, fix);
        } else if let Ok(definition) = client.get_trigger(&trigger.name).await
            && let Err(error) = definition.validate()
        {
            // An earlier release may have stored a definition that this release rejects.
            let fix = "correct the trigger's definition, and apply it again";
            report.add_issue("triggers", Severity::Warning, error, fix);
        }
    }
    Some(())
}

async fn check_inboxes(report: &mut Report, client: &Client) -> Option<()> {
    let inboxes =
        report.record_error("inboxes", client.inspect().list_inboxes().await, STORE_FIX)?;
    for inbox in inboxes {
        if inbox.dead_lettered_count > 0 {
            let detail =
                format!("`{}` has {} dead-lettered", inbox.name, inbox.dead_lettered_count);
            let fix = "list the reasons with `runtree inbox list NAME --aside`, then move or \
                       remove the items";
            report.add_issue("inboxes", Severity::Warning, detail, fix);
        }
    }
    Some(())
}
