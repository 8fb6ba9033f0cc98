//! Ids and shards. Ids are stored, so changing a derivation changes the stored format.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use uuid::{Builder, Uuid};

use super::{Code, Millis, Problem};

/// A partition of the state store. A run tree is in one shard, so each commit touches one Redis
/// Cluster slot.
pub type Shard = u8;
pub const SHARD_COUNT: Shard = 16;

/// The id of a run, a worker or another record: a version 8 UUID whose last byte selects its shard.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Id(Uuid);

impl Id {
    /// Generates an id in `shard`. It starts with the timestamp `now`, so that runs that are
    /// created together are stored together. The low bits of `unique_bits` fill the rest.
    pub fn generate(now: Millis, unique_bits: u128, shard: Shard) -> Self {
        let mut bytes = (unique_bits << 8).to_be_bytes();
        bytes[..6].copy_from_slice(&now.to_be_bytes()[2..]);
        Self::from_custom_bytes(bytes).with_shard(shard)
    }

    /// Derives an id by hashing `parts`, such as an activity name and an idempotency key.
    pub fn from_name_parts(parts: &[&str]) -> Self {
        Self::from_custom_bytes(hash_parts(parts.iter().map(|part| part.as_bytes())))
    }

    /// Derives the id of the root with an idempotency `key`. `first_name` is its activity's name before
    /// any rename.
    pub fn from_root_key(first_name: &str, key: &str) -> Self {
        Self::from_name_parts(&[first_name, key])
    }

    /// Overwrites the version and variant bits of `bytes`, to make a valid UUID.
    pub(crate) fn from_custom_bytes(bytes: [u8; 16]) -> Self {
        Self(Builder::from_custom_bytes(bytes).into_uuid())
    }

    pub fn from_bytes(bytes: [u8; 16]) -> Self {
        Self(Uuid::from_bytes(bytes))
    }

    pub fn as_bytes(&self) -> &[u8; 16] {
        self.0.as_bytes()
    }

    pub fn shard(self) -> Shard {
        self.as_bytes()[15] % SHARD_COUNT
    }

    /// Returns this id with its last byte replaced by `shard`.
    pub fn with_shard(self, shard: Shard) -> Self {
        let mut bytes = *self.as_bytes();
        bytes[15] = shard;
        Self::from_bytes(bytes)
    }

    /// Decodes the concatenated ids in `bytes`, ignoring a shorter remainder.
    pub fn decode_all(bytes: &[u8]) -> impl DoubleEndedIterator<Item = Self> {
        bytes.as_chunks().0.iter().map(|chunk| Self::from_bytes(*chunk))
    }

    /// Builds the error for a run with this id that is not in the state store.
    pub fn to_not_found_error(self) -> Problem {
        Code::UnknownRun.with_message(format!(
            "there is no run {self}; it was never started here, or retention has removed it"
        ))
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Id {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        text.trim().parse().map(Self).map_err(|_| {
            Code::InvalidInput.with_message(format!("{text:?} is not a run id; a run id is a UUID"))
        })
    }
}

/// Returns the first 16 bytes of the BLAKE3 hash of `parts`.
pub(crate) fn hash_parts<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> [u8; 16] {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        // The length prefix distinguishes ("ab", "c") from ("a", "bc").
        hasher.update(&(part.len() as u32).to_be_bytes()).update(part);
    }
    let mut bytes = [0; 16];
    bytes.copy_from_slice(&hasher.finalize().as_bytes()[..16]);
    bytes
}
