//! Checks Redis's version, durability and replicas.

use runtree_storage::{Acknowledgement, DurabilityError, Redis};

use super::report::{Report, Severity, Usability};
use crate::settings::Settings;

pub(super) async fn check_redis(report: &mut Report, url: &str, settings: &Settings) -> Usability {
    let result =
        Redis::inspect_durability(url, &settings.namespace, settings.get_durability_options())
            .await;
    let fix = "start Redis 7.0 or later, and check RUNTREE_REDIS_URL and the user's permissions";
    let Some(status) = report.record_error("redis", result, fix) else {
        return Usability::Unusable;
    };
    report.add_ok("redis", format_args!("version {}", status.version));
    if let Some(warning) = &status.warning {
        let fix = "use `appendonly yes`, `appendfsync always` and `maxmemory-policy noeviction`, \
                   allow `+config|get`, and do not set redis_replicas to 0";
        report.add_issue("durability", Severity::Warning, format_args!("Redis {warning}"), fix);
    }
    if let Some(error) = &status.error {
        report.add_issue(
            "durability",
            Severity::Fault,
            format_args!("Redis {error}"),
            get_fix(error),
        );
        return match error {
            DurabilityError::DataLoss { .. } => Usability::Usable,
            // The remaining checks may write, and would each wait for a timeout.
            _ => Usability::Unusable,
        };
    }
    if status.warning.is_none() {
        report.add_ok("durability", describe_acknowledgement(status.acknowledgement));
    }
    Usability::Usable
}

fn get_fix(error: &DurabilityError) -> &'static str {
    match error {
        DurabilityError::DataLoss { .. } => "change the setting with CONFIG SET and in redis.conf",
        DurabilityError::MissingReplicas { .. } => {
            "reconnect the replicas, or lower redis_replicas"
        }
        DurabilityError::MultiplePrimaries { .. } => {
            "keep the primary that has the latest runs, and run REPLICAOF on the other hosts"
        }
    }
}

fn describe_acknowledgement(acknowledgement: Acknowledgement) -> String {
    match acknowledgement {
        Acknowledgement::Reply => "Redis syncs every write, and evicts nothing".into(),
        Acknowledgement::Fsync => "each commit waits for WAITAOF, and Redis evicts nothing".into(),
        Acknowledgement::Replicas(count) => {
            format!("each commit waits for {count} of the replicas, and Redis evicts nothing")
        }
    }
}
