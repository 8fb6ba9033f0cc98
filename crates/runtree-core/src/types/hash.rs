//! Hash maps that are seeded from the thread's `fastrand` generator, so that a simulation can
//! reproduce their iteration order.

use std::hash::BuildHasher;

use foldhash::fast::{FixedState, FoldHasher};

pub type HashMap<K, V> = std::collections::HashMap<K, V, SeededState>;
pub type HashSet<T> = std::collections::HashSet<T, SeededState>;

#[derive(Clone, Debug)]
pub struct SeededState(FixedState);

impl Default for SeededState {
    fn default() -> Self {
        Self(FixedState::with_seed(fastrand::u64(..)))
    }
}

impl BuildHasher for SeededState {
    type Hasher = FoldHasher<'static>;

    fn build_hasher(&self) -> Self::Hasher {
        self.0.build_hasher()
    }
}
