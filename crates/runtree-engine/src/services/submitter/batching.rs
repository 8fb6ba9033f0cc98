//! Splits new runs into commands.

use runtree_core::{Id, Shard, lifecycle::NewRun, types::HashMap};

/// The estimated size at which a command is full, which bounds how long one commit occupies the
/// state store. The last run of a command may exceed it.
pub const MAX_COMMAND_BYTES: usize = 1_200 << 10;

/// Where the latest run of one limiter was put.
struct BatchPosition {
    shard: Shard,
    batch_index: usize,
}

fn get_limiter_key(run: &NewRun) -> Option<Id> {
    run.metadata.as_ref()?.admission?.limit_key
}

/// Splits `items` into batches to commit sequentially, so that the runs of each concurrency limiter
/// become visible in order. The shards of a batch commit concurrently, so a limiter's runs move on
/// to the next batch whenever their shard changes.
pub fn split_ordered_batches<T>(items: Vec<T>, get_run: impl Fn(&T) -> &NewRun) -> Vec<Vec<T>> {
    if items.iter().all(|item| get_limiter_key(get_run(item)).is_none()) {
        return vec![items];
    }
    let mut batches = Vec::<Vec<T>>::new();
    let mut positions = HashMap::default();
    for item in items {
        let run = get_run(&item);
        let shard = run.id.shard();
        let mut batch_index = 0;
        if let Some(key) = get_limiter_key(run) {
            let position = positions.entry(key).or_insert(BatchPosition { shard, batch_index: 0 });
            if position.shard != shard {
                position.shard = shard;
                position.batch_index += 1;
            }
            batch_index = position.batch_index;
        }
        if batch_index >= batches.len() {
            batches.resize_with(batch_index + 1, Vec::new);
        }
        batches[batch_index].push(item);
    }
    batches
}

/// Splits `runs` into chunks of about [`MAX_COMMAND_BYTES`].
pub fn split_into_commands(runs: Vec<NewRun>) -> impl Iterator<Item = Vec<NewRun>> {
    split_by_size(runs, MAX_COMMAND_BYTES, NewRun::estimate_size_bytes)
}

/// Splits `items` greedily and in order. A chunk ends once its total size reaches `target_size`.
pub fn split_by_size<T>(
    items: Vec<T>,
    target_size: usize,
    get_size: impl Fn(&T) -> usize,
) -> impl Iterator<Item = Vec<T>> {
    let mut items = items.into_iter();
    std::iter::from_fn(move || {
        let mut chunk = Vec::new();
        let mut chunk_size = 0;
        while chunk_size < target_size
            && let Some(item) = items.next()
        {
            chunk_size += get_size(&item);
            chunk.push(item);
        }
        (!chunk.is_empty()).then_some(chunk)
    })
}
