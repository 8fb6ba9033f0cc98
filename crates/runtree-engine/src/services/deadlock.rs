//! Reads the part of the wait-for graph that some runs depend on. See [`runtree_core::deadlock`].

use runtree_core::{
    Id,
    deadlock::{Deadlock, WaitGraph},
    schema::{LimiterState, RecordKind},
    types::HashSet,
};

use super::catalog::Catalog;
use crate::{Result, reader::Reader};

/// Finds the deadlocks whose victim is among `candidates`. The records are read at different times,
/// so a result is certain only once a later call confirms it.
pub async fn find_deadlocks(
    reader: &Reader,
    catalog: &Catalog,
    candidates: &[Id],
) -> Result<Vec<Deadlock>> {
    Ok(read_wait_graph(reader, catalog, candidates).await?.find_deadlocks(candidates))
}

/// Loads the graph breadth-first, from the runs `start_ids`.
pub async fn read_wait_graph(
    reader: &Reader,
    catalog: &Catalog,
    start_ids: &[Id],
) -> Result<WaitGraph> {
    let mut graph = WaitGraph::default();
    let mut visited = HashSet::default();
    let mut frontier = Vec::from_iter(start_ids.iter().copied().filter(|id| visited.insert(*id)));
    while !frontier.is_empty() {
        frontier.sort_unstable_by_key(|id| id.shard());
        let runs = reader.read_existing_runs(&frontier).await?;
        frontier.clear();
        for run in runs {
            if let Some(key) = run.get_limit_key().filter(|_| run.is_waiting_for_permit())
                && !graph.contains(key)
            {
                let definitions = catalog.get_limited_definitions(HashSet::default()).await?;
                let limit = definitions
                    .get(&*run.activity)
                    .and_then(|definition| definition.limit.as_ref());
                let limiter_state: LimiterState = reader
                    .read_records(&[RecordKind::LimiterState.to_key(key)])
                    .await?
                    .remove(0)
                    .unwrap_or_default();
                let holder_ids =
                    Vec::from_iter(limiter_state.permits.iter().map(|permit| permit.run_id));
                let holders = reader.read_intact_runs(&holder_ids).await?;
                frontier.extend(graph.add_limit(
                    key,
                    limit.map(|limit| limit.running),
                    &limiter_state,
                    &holders,
                ));
                visited.insert(key);
            }
            frontier.extend(graph.add_run(run));
        }
        frontier.retain(|id| visited.insert(*id));
    }
    Ok(graph)
}
