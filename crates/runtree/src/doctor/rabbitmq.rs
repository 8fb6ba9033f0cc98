//! Checks RabbitMQ's version, and that it accepts messages.

use runtree_storage::{Amqp, Broker};

use super::report::{Report, Severity, Usability};
use crate::settings::Settings;

const CHECK: &str = "rabbitmq";
/// The major and minor number of the oldest supported release.
const MIN_VERSION: [u32; 2] = [3, 10];

pub(super) async fn check_rabbitmq(
    report: &mut Report,
    url: &str,
    settings: &Settings,
) -> Usability {
    let fix = "start RabbitMQ, and check RUNTREE_AMQP_URL, the password and the vhost";
    let Some(broker) = report.record_error(CHECK, Amqp::new(url, &settings.namespace), fix) else {
        return Usability::Unusable;
    };
    let Some(version) = report.record_error(CHECK, broker.get_server_version().await, fix) else {
        return Usability::Unusable;
    };
    let version = version.unwrap_or_default();
    let version_numbers: Vec<u32> =
        version.split('.').map_while(|part| part.parse().ok()).collect();
    if !version_numbers.is_empty() && version_numbers[..] < MIN_VERSION[..] {
        let fix = "upgrade to 3.10 or later";
        report.add_issue(CHECK, Severity::Fault, format_args!("version {version}"), fix);
        return Usability::Unusable;
    }
    let fix = "clear any memory or disk alarm (`rabbitmq-diagnostics alarms`), and grant the user \
               write permission on amq.default and on the namespace's exchanges and queues";
    let can_publish = report.record_error(CHECK, broker.check_publishing().await, fix).is_some();
    broker.close().await;
    if !can_publish {
        return Usability::Unusable;
    }
    report.add_ok(CHECK, format_args!("version {version}"));
    Usability::Usable
}
