//! Post-order traversal of run trees of any size, in bounded memory.

use std::sync::Arc;

use runtree_core::{ChildRef, Id, Run};

use super::Reader;
use crate::Result;

/// The maximum number of children read at a time, which bounds the runs held for each level.
const BATCH_SIZE: usize = 1_000;

/// Iterates over runs and their descendants. Each run is read before its children, and returned
/// after them.
pub struct DescendantIterator {
    /// The traversal's stack, with the deepest level last.
    levels: Vec<Level>,
    is_followed: fn(&ChildRef) -> bool,
}

struct Level {
    runs: Vec<Arc<Run>>,
    unread_child_ids: Vec<Id>,
}

impl DescendantIterator {
    pub async fn start(
        reader: &Reader,
        runs: Vec<Arc<Run>>,
        is_followed: fn(&ChildRef) -> bool,
    ) -> Result<Self> {
        let mut iterator = Self { levels: Vec::new(), is_followed };
        iterator.push_level(reader, runs).await?;
        Ok(iterator)
    }

    async fn push_level(&mut self, reader: &Reader, runs: Vec<Arc<Run>>) -> Result<()> {
        let mut unread_child_ids = Vec::new();
        for parent in runs.iter().filter(|parent| parent.children.count() > 0) {
            let child_refs = reader.read_child_refs(parent, 0).await?.into_iter();
            unread_child_ids.extend(child_refs.filter(self.is_followed).map(|child| child.id));
        }
        self.levels.push(Level { runs, unread_child_ids });
        Ok(())
    }

    pub async fn read_next_batch(&mut self, reader: &Reader) -> Result<Option<Vec<Arc<Run>>>> {
        while let Some(Level { unread_child_ids, .. }) = self.levels.last_mut()
            && !unread_child_ids.is_empty()
        {
            let ids = unread_child_ids.split_off(unread_child_ids.len().saturating_sub(BATCH_SIZE));
            let children = reader.read_existing_runs(&ids).await?;
            self.push_level(reader, children).await?;
        }
        Ok(self.levels.pop().map(|level| level.runs))
    }
}
