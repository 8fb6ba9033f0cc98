//! Prometheus metrics. They are read from the state store, so all processes report the same values.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
    time::Duration,
};

use axum::extract::State;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, NoLabelSet, text},
    metrics::MetricType,
    registry::Registry,
};
use runtree::inspect::{ActivityStats, InboxInfo, MessageCounts, Stall};
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{
    response::{ApiResult, create_response},
    state::{ServerState, StateExtractor},
};

const OPEN_METRICS_CONTENT_TYPE: &str =
    "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// After this time the broker's metrics are omitted. The scrape must still succeed, because the
/// backlog matters most while the broker is unreachable.
const BROKER_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) fn build_routes() -> OpenApiRouter<Arc<ServerState>> {
    OpenApiRouter::new().routes(routes!(get_metrics))
}

/// Get the Prometheus metrics
#[utoipa::path(
    get,
    path = "/metrics",
    operation_id = "metrics",
    responses((
        status = OK,
        description = "The metrics of the whole namespace",
        body = String,
        content_type = "application/openmetrics-text",
    )),
)]
async fn get_metrics(State(state): StateExtractor) -> ApiResult {
    let client = &state.client;
    let (activity_stats, inboxes, stalls, message_counts) = tokio::join!(
        client.inspect().get_activity_stats(),
        client.inspect().list_inboxes(),
        client.inspect().list_stalls(),
        tokio::time::timeout(BROKER_TIMEOUT, client.inspect().count_ingress_messages()),
    );
    let snapshot = MetricsSnapshot {
        activity_stats: activity_stats?,
        inboxes: inboxes?,
        stalls: stalls?,
        message_counts: message_counts.ok().and_then(Result::ok).flatten(),
    };
    let mut registry = Registry::with_prefix("runtree");
    registry.register_collector(Box::new(snapshot));
    let mut body = String::new();
    text::encode(&mut body, &registry).expect("writing to a String cannot fail");
    Ok(create_response(OPEN_METRICS_CONTENT_TYPE, body))
}

/// The data of one scrape.
#[derive(Debug)]
struct MetricsSnapshot {
    /// Keyed by activity name.
    activity_stats: BTreeMap<String, ActivityStats>,
    inboxes: Vec<InboxInfo>,
    stalls: Vec<Stall>,
    /// `None` with the embedded store, or if the broker did not respond.
    message_counts: Option<MessageCounts>,
}

/// A gauge with one value per activity.
struct ActivityGauge {
    name: &'static str,
    help: &'static str,
    get_value: fn(&ActivityStats) -> f64,
}

const ACTIVITY_GAUGES: [ActivityGauge; 11] = [
    ActivityGauge {
        name: "limited",
        help: "Pending runs that are blocked by a concurrency limit or a rate limit.",
        get_value: |stats| stats.limited_count as f64,
    },
    ActivityGauge {
        name: "open",
        help: "Manual runs that await completion.",
        get_value: |stats| stats.open_count as f64,
    },
    ActivityGauge {
        name: "backlog",
        help: "Pending runs that are ready for a worker.",
        get_value: |stats| stats.pending_count as f64,
    },
    ActivityGauge {
        name: "backlog_age_seconds",
        help: "Time that the oldest run in the backlog has spent in its queue.",
        get_value: |stats| stats.backlog_age_seconds,
    },
    ActivityGauge {
        name: "running",
        help: "Runs that occupy a worker slot.",
        get_value: |stats| stats.running_count as f64,
    },
    ActivityGauge {
        name: "waiting",
        help: "Runs that are waiting in a worker's memory and occupy no slot.",
        get_value: |stats| stats.waiting_count as f64,
    },
    ActivityGauge {
        name: "suspended",
        help: "Runs that are waiting without a worker.",
        get_value: |stats| stats.suspended_count as f64,
    },
    ActivityGauge {
        name: "blocked",
        help: "Pending runs that are blocked by a replay mismatch until they are resumed.",
        get_value: |stats| stats.blocked_count as f64,
    },
    ActivityGauge {
        name: "scheduled",
        help: "Runs that are waiting for a delay or a retry back-off to elapse.",
        get_value: |stats| stats.scheduled_count as f64,
    },
    ActivityGauge {
        name: "deferred",
        help: "Runs that are deferred until another run ends.",
        get_value: |stats| stats.deferred_count as f64,
    },
    ActivityGauge {
        name: "workers",
        help: "Ready workers that have registered the activity.",
        get_value: |stats| stats.worker_count as f64,
    },
];

impl Collector for MetricsSnapshot {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        self.encode_activity_gauges(&mut encoder)?;
        self.encode_ended_runs(&mut encoder)?;
        self.encode_run_durations(&mut encoder)?;
        self.encode_inbox_items(&mut encoder)?;
        self.encode_stalls(&mut encoder)?;
        self.encode_message_counts(&mut encoder)
    }
}

impl MetricsSnapshot {
    fn encode_activity_gauges(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        for ActivityGauge { name, help, get_value } in ACTIVITY_GAUGES {
            let mut metric = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for (activity, stats) in &self.activity_stats {
                let labels = [("activity", activity.as_str())];
                metric.encode_family(&labels)?.encode_gauge(&get_value(stats))?;
            }
        }
        Ok(())
    }

    fn encode_ended_runs(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        let help = "Runs that have ended, by final status.";
        let mut metric =
            encoder.encode_descriptor("runs_ended", help, None, MetricType::Counter)?;
        for (activity, stats) in &self.activity_stats {
            let counts_by_status = [
                ("succeeded", stats.succeeded_count),
                ("failed", stats.failed_count),
                ("cancelled", stats.cancelled_count),
                ("skipped", stats.skipped_count),
            ];
            for (status, count) in counts_by_status {
                let labels = [("activity", activity.as_str()), ("status", status)];
                metric
                    .encode_family(&labels)?
                    .encode_counter::<NoLabelSet, _, u64>(&count, None)?;
            }
        }
        Ok(())
    }

    fn encode_run_durations(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        let help = "Time from the start of a run's first attempt to the end of the run.";
        let mut metric =
            encoder.encode_descriptor("run_duration_seconds", help, None, MetricType::Histogram)?;
        for (activity, stats) in &self.activity_stats {
            let mut buckets = Vec::new();
            let mut total_count = 0;
            for (upper_bound, count) in stats.durations.buckets() {
                let upper_bound = upper_bound.map_or(f64::INFINITY, |bound| bound.as_secs_f64());
                buckets.push((upper_bound, count));
                total_count += count;
            }
            let total_seconds = stats.durations.sum().as_secs_f64();
            metric
                .encode_family(&[("activity", activity.as_str())])?
                .encode_histogram::<NoLabelSet>(total_seconds, total_count, &buckets, None)?;
        }
        Ok(())
    }

    fn encode_inbox_items(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        let help = "Items in an inbox, by state: held (pending) or aside (dead-lettered).";
        let mut metric = encoder.encode_descriptor("inbox_items", help, None, MetricType::Gauge)?;
        for inbox in &self.inboxes {
            for (state, count) in
                [("held", inbox.pending_count), ("aside", inbox.dead_lettered_count)]
            {
                let labels = [("inbox", inbox.name.as_str()), ("state", state)];
                metric.encode_family(&labels)?.encode_gauge(&(count as f64))?;
            }
        }
        Ok(())
    }

    fn encode_stalls(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        let help = "1 while the labelled cause prevents runnable work from running.";
        let mut metric = encoder.encode_descriptor("stalled", help, None, MetricType::Gauge)?;
        // Several stalls can have the same labels, but a label set must appear only once.
        let label_values: BTreeSet<_> = self
            .stalls
            .iter()
            .map(|stall| (stall.activity.clone().unwrap_or_default(), stall.cause.to_string()))
            .collect();
        for (activity, cause) in label_values {
            let labels = [("activity", activity.as_str()), ("cause", cause.as_str())];
            metric.encode_family(&labels)?.encode_gauge(&1_i64)?;
        }
        Ok(())
    }

    fn encode_message_counts(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        let Some(MessageCounts { submitted_count: submitted, rejected_count: rejected, .. }) =
            self.message_counts
        else {
            return Ok(());
        };
        for (name, help, count) in [
            ("submitted_messages", "Published AMQP messages that are not yet consumed.", submitted),
            ("rejected_messages", "Published AMQP messages that were rejected.", rejected),
        ] {
            let mut metric = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            metric.encode_gauge(&i64::from(count))?;
        }
        Ok(())
    }
}
