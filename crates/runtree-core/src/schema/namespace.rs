//! The settings that govern a whole namespace, and are therefore stored in it.

use serde::{Deserialize, Serialize};

use super::{RecordKey, RecordKind};
use crate::types::{Id, Millis, limits};

/// A value is `None` until it is set explicitly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NamespaceSettings {
    pub retention_ms: Option<Millis>,
    pub max_runs: Option<u64>,
    pub max_bytes: Option<u64>,
    pub max_payload: Option<u64>,
}

/// The limit on deferred exchanges that a quota of the broker has caused.
#[derive(Serialize, Deserialize)]
pub struct ExchangeLimit {
    pub max_count: u64,
    pub expires_at: Millis,
}

impl NamespaceSettings {
    pub const DEFAULT_RETENTION_MS: Millis = 7 * 24 * 60 * 60 * 1_000;
    pub const DEFAULT_MAX_RUNS: u64 = 1_000_000;

    pub fn get_key() -> RecordKey {
        RecordKind::Settings.to_key(Id::default())
    }

    fn combine(self, other: Self, choose: fn(Option<u64>, Option<u64>) -> Option<u64>) -> Self {
        Self {
            retention_ms: choose(self.retention_ms, other.retention_ms),
            max_runs: choose(self.max_runs, other.max_runs),
            max_bytes: choose(self.max_bytes, other.max_bytes),
            max_payload: choose(self.max_payload, other.max_payload),
        }
    }

    /// Takes the values that are not set from `fallback`.
    pub fn or(self, fallback: Self) -> Self {
        self.combine(fallback, Option::or)
    }

    /// Takes the values of `other` that are higher, or are not set here.
    pub fn raise_to(self, other: Self) -> Self {
        self.combine(other, Option::max)
    }

    pub fn get_retention_ms(self) -> Millis {
        self.retention_ms.unwrap_or(Self::DEFAULT_RETENTION_MS)
    }

    pub fn get_max_runs(self) -> u64 {
        self.max_runs.unwrap_or(Self::DEFAULT_MAX_RUNS)
    }

    pub fn get_max_payload(self) -> usize {
        self.max_payload.map_or(limits::DEFAULT_MAX_PAYLOAD_BYTES, |byte_count| byte_count as usize)
    }
}
