//! Checks an installation, and suggests a fix for each fault.

#[cfg(feature = "otlp")]
mod collector;
mod ingress;
mod namespace;
mod rabbitmq;
mod redis;
mod report;

pub use self::report::{Finding, Severity};
use self::report::{Report, Usability};
use crate::{client::Client, settings::Settings};

/// Checks the servers or the embedded store, the backlog, retention, triggers, inboxes, AMQP
/// ingress and, with the feature `otlp`, the trace collector.
///
/// A failed check is reported as a [`Finding`], and skips only the checks that depend on it.
pub async fn doctor(settings: Settings) -> Vec<Finding> {
    let mut report = Report::default();
    let store = match &settings.redis_url {
        Some(url) => redis::check_redis(&mut report, url, &settings).await,
        None => Usability::Usable,
    };
    let broker = match &settings.amqp_url {
        Some(url) => rabbitmq::check_rabbitmq(&mut report, url, &settings).await,
        None => Usability::Usable,
    };
    if store == Usability::Usable
        && let Some(client) = connect_client(&mut report, settings).await
    {
        namespace::check_namespace(&mut report, &client).await;
        if broker == Usability::Usable {
            ingress::check_ingress(&mut report, &client).await;
        }
        client.close().await;
    }
    #[cfg(feature = "otlp")]
    collector::check_collector(&mut report).await;
    report.into_findings()
}

async fn connect_client(report: &mut Report, settings: Settings) -> Option<Client> {
    // The Redis check has already reported any risk of data loss.
    let result = Client::connect(Settings { allow_data_loss: true, ..settings }).await;
    let client =
        report.record_error("store", result, "correct the setting that the error names")?;
    let settings = client.settings();
    let backend = if settings.redis_url.is_some() { "on servers" } else { "embedded" };
    report.add_ok("store", format_args!("the namespace `{}`, {backend}", settings.namespace));
    Some(client)
}
