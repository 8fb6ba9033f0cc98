//! Applies definitions to the catalog, and updates the broker's exchanges and queues to match.

use runtree_core::{
    catalog::{Applying, CatalogChange, ChangeAction, Definitions, WriteSource},
    schema::{Queue, QueueClass},
};
use runtree_engine::{Result, services::Services};

use crate::inspect::Inspector;

pub(crate) async fn apply_definitions(
    services: &Services,
    inspector: &Inspector,
    definitions: &Definitions,
    options: Applying,
) -> Result<Vec<CatalogChange>> {
    let needs_ingress = !definitions.inboxes.is_empty()
        || definitions.activities.iter().any(|activity| activity.external);
    if needs_ingress
        && !options.dry_run
        && let Err(error) = services.ingress_queues.declare_public_exchanges().await
    {
        tracing::warn!("the exchanges will be declared when a worker starts: {error}");
    }
    let changes =
        services.catalog.write_definitions(definitions, WriteSource::Apply(options)).await?;
    for change in &changes {
        // The apply has succeeded even if this fails.
        if change.action == ChangeAction::Removed
            && change.kind == "activity"
            && !options.dry_run
            && let Err(error) = delete_unused_queues(services, inspector, &change.name).await
        {
            tracing::warn!("the queues of `{}` were not deleted: {error}", change.name);
        }
    }
    Ok(changes)
}

/// Deletes the queues of `activity` if it has no ready worker and no pending run.
async fn delete_unused_queues(
    services: &Services,
    inspector: &Inspector,
    activity: &str,
) -> Result<()> {
    let broker = &services.engine.broker;
    // The embedded store has no queues to delete.
    if broker.get_ingress().is_none() {
        return Ok(());
    }
    let stats = inspector.get_activity_stats().await?.remove(activity).unwrap_or_default();
    if stats.worker_count == 0 && stats.pending_count == 0 {
        for class in [QueueClass::Children, QueueClass::Roots] {
            broker.delete_queue(&Queue { class, activity: activity.into() }).await?;
        }
    }
    Ok(())
}
