//! The operations on a namespace. Each service holds its own state and the services that it uses.

pub mod catalog;
pub mod deadlock;
pub mod deferred_exchanges;
pub mod flows;
pub mod inboxes;
pub mod ingress_queues;
pub mod retry;
pub mod runs;
pub mod signals;
pub mod submitter;
pub mod triggers;
pub mod worker_registry;

use std::sync::Arc;

use futures_util::future::BoxFuture;
use runtree_storage::{Broker, StateStore};

use self::{
    catalog::Catalog, deferred_exchanges::DeferredExchanges, flows::FlowService,
    inboxes::InboxService, ingress_queues::IngressQueues, retry::RetryService, runs::RunService,
    signals::SignalService, submitter::Submitter, triggers::TriggerService,
    worker_registry::WorkerRegistry,
};
use crate::{Result, config::EngineConfig, engine::Engine};

/// One of each service, over one engine. Only the code that assembles tasks takes all of them.
#[derive(Clone)]
pub struct Services {
    pub engine: Arc<Engine>,
    pub workers: WorkerRegistry,
    pub exchanges: Arc<DeferredExchanges>,
    pub ingress_queues: Arc<IngressQueues>,
    pub catalog: Arc<Catalog>,
    pub submitter: Submitter,
    pub runs: RunService,
    pub retries: RetryService,
    pub signals: SignalService,
    pub flows: FlowService,
    pub inboxes: Arc<InboxService>,
    pub triggers: TriggerService,
}

impl Services {
    pub fn start(
        store: Arc<dyn StateStore>,
        broker: Arc<dyn Broker>,
        config: EngineConfig,
    ) -> BoxFuture<'static, Result<Self>> {
        Box::pin(async move {
            let engine = Engine::start(store, broker, config).await?;
            Ok(Self::new(Arc::new(engine)))
        })
    }

    fn new(engine: Arc<Engine>) -> Self {
        let exchanges = Arc::new(DeferredExchanges::new(engine.clone()));
        let ingress_queues = Arc::new(IngressQueues::new(engine.clone(), exchanges.clone()));
        let catalog = Arc::new(Catalog::new(engine.clone(), ingress_queues.clone()));
        let submitter = Submitter::new(engine.clone(), catalog.clone(), exchanges.clone());
        let runs = RunService::new(engine.clone());
        Self {
            workers: WorkerRegistry::new(engine.clone()),
            flows: FlowService::new(engine.clone(), submitter.clone()),
            retries: RetryService::new(engine.clone()),
            signals: SignalService::new(engine.clone(), catalog.clone()),
            inboxes: Arc::new(InboxService::new(engine.clone(), catalog.clone())),
            triggers: TriggerService::new(engine.clone(), catalog.clone()),
            engine,
            exchanges,
            ingress_queues,
            catalog,
            submitter,
            runs,
        }
    }
}
