//! Generates ids and sequence numbers.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use runtree_core::{AdmissionState, Id, SHARD_COUNT, Shard};

use super::Clock;

/// How many consecutive ids share a shard, so that runs created together share commits and
/// messages.
const IDS_PER_SHARD: u64 = 4_096;

pub struct IdGenerator {
    clock: Arc<Clock>,
    /// Makes the ids of different processes differ.
    seed: u128,
    generated_count: AtomicU64,
    next_sequence_number: AtomicU64,
}

impl IdGenerator {
    pub fn new(clock: Arc<Clock>, seed: u128) -> Self {
        Self { clock, seed, generated_count: 0.into(), next_sequence_number: 0.into() }
    }

    pub fn generate_id(&self) -> Id {
        let index = self.generated_count.fetch_add(1, Relaxed);
        let shard = ((self.seed >> 120) as u64 + index / IDS_PER_SHARD) % u64::from(SHARD_COUNT);
        Id::generate(self.clock.now(), self.seed.wrapping_add(index.into()), shard as Shard)
    }

    pub fn get_process_id(&self) -> Id {
        Id::from_bytes(self.seed.to_be_bytes())
    }

    /// Returns a position in an inbox or a limiter's wait queue, greater than all that this process
    /// has generated.
    pub fn generate_sequence_number(&self) -> u64 {
        self.next_sequence_number
            .fetch_max(AdmissionState::get_first_sequence_number(self.clock.now()), Relaxed);
        self.next_sequence_number.fetch_add(1, Relaxed)
    }
}
