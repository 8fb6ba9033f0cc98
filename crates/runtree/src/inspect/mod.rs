//! Statistics, diagnostics and other read-only views of a namespace, for dashboards and monitoring.
//!
//! [`Client::inspect`](crate::Client::inspect) returns the [`Inspector`].

mod activity_stats;
mod block_reason;
mod runs;
mod scope_check;
mod search;
mod stalls;
mod timeline;
mod workers;

use std::sync::Arc;

pub use runtree_engine::services::{
    inboxes::InboxInfo, ingress_queues::MessageCounts, triggers::TriggerInfo,
};
use runtree_engine::{
    Result,
    engine::Engine,
    services::{
        Services, catalog::Catalog, inboxes::InboxService, ingress_queues::IngressQueues,
        triggers::TriggerService,
    },
};

pub use self::{
    activity_stats::{ActivityInfo, ActivityStats, DurationHistogram},
    block_reason::BlockReason,
    runs::{LogLine, Tree},
    search::{Cursor, Filter, Page},
    stalls::{Stall, StallCause},
    timeline::{Phase, Timeline, TimelineRow},
    workers::WorkerInfo,
};

/// Read-only access to a namespace. Cloning is cheap.
#[derive(Clone)]
pub struct Inspector {
    engine: Arc<Engine>,
    catalog: Arc<Catalog>,
    inbox_service: Arc<InboxService>,
    trigger_service: TriggerService,
    ingress_queues: Arc<IngressQueues>,
}

impl Inspector {
    pub(crate) fn new(services: &Services) -> Self {
        Self {
            engine: services.engine.clone(),
            catalog: services.catalog.clone(),
            inbox_service: services.inboxes.clone(),
            trigger_service: services.triggers.clone(),
            ingress_queues: services.ingress_queues.clone(),
        }
    }

    /// Lists the inboxes that are declared or contain items, sorted by name.
    pub async fn list_inboxes(&self) -> Result<Vec<InboxInfo>> {
        self.inbox_service.list_inboxes().await
    }

    /// Lists the triggers, including schedules, sorted by name.
    pub async fn list_triggers(&self) -> Result<Vec<TriggerInfo>> {
        self.trigger_service.list_triggers().await
    }

    /// Counts the submitted and the rejected AMQP messages that are in their queues. Returns `None`
    /// on the embedded store.
    ///
    /// # Errors
    /// Fails if RabbitMQ does not respond.
    pub async fn count_ingress_messages(&self) -> Result<Option<MessageCounts>> {
        self.ingress_queues.count_messages().await
    }
}
