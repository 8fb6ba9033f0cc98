//! The stored state of concurrency limits and rate limits. The rules are in [`crate::limiter`].

use std::{collections::HashMap, sync::Arc};

use bytes::{Buf, BufMut, Bytes};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Run, names::id_prefix};
use crate::types::{Id, Json, Limit, Millis, Status};

/// Identifies a limiter: an activity's rate limit, or its concurrency limit for one key.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LimiterId {
    pub id: Id,
    pub is_rate_limit: bool,
    pub activity: Arc<str>,
}

impl LimiterId {
    pub fn for_rate_limit(activity: &Arc<str>) -> Self {
        Self {
            id: Id::from_name_parts(&[id_prefix::RATE_LIMITER, activity, ""]),
            is_rate_limit: true,
            activity: activity.clone(),
        }
    }

    pub(crate) fn for_concurrency_limit(run: &Run) -> Option<Self> {
        Some(Self {
            id: run.get_limit_key()?,
            is_rate_limit: false,
            activity: run.activity.clone(),
        })
    }

    /// Returns the stage of the runs that wait for this limiter.
    pub fn get_admission_stage(&self) -> AdmissionStage {
        if self.is_rate_limit {
            AdmissionStage::RateLimit
        } else {
            AdmissionStage::ConcurrencyLimit
        }
    }

    /// Encodes a `LimiterChecks` entry, which requests an evaluation at `due_at`. `nonce`
    /// distinguishes it from an entry that a coordinator has already read and is about to remove.
    pub fn encode_check_entry(&self, due_at: Millis, nonce: u64) -> Bytes {
        let mut entry = Vec::new();
        entry.put_u64(due_at);
        entry.put_u64(nonce);
        entry.put_slice(self.id.as_bytes());
        entry.put_u8(self.is_rate_limit.into());
        entry.put_slice(self.activity.as_bytes());
        entry.into()
    }

    pub fn decode_check_entry(entry: &[u8]) -> Option<Self> {
        let id_offset = size_of::<Millis>() + size_of::<u64>();
        let (id_bytes, remainder) = entry.get(id_offset..)?.split_first_chunk()?;
        let (is_rate_limit, activity) = remainder.split_first()?;
        Some(Self {
            id: Id::from_bytes(*id_bytes),
            is_rate_limit: *is_rate_limit == 1,
            activity: str::from_utf8(activity).ok()?.into(),
        })
    }
}

impl Limit {
    /// Derives the id of the limiter for `input`. Inputs that lack the `per` field share one.
    pub(crate) fn derive_limit_key(&self, activity: &str, input: &Json) -> Id {
        let value = self.per.as_deref().and_then(|path| find_field(input, path));
        let value = value.unwrap_or_else(Json::null);
        // 7 and "7" are the same key, because CSV input has only strings.
        let text = value.to_canonical_text();
        Id::from_name_parts(&[id_prefix::CONCURRENCY_LIMITER, activity, text.trim_matches('"')])
    }
}

/// Returns the value at `path`, whose first segment stands for `input` itself.
fn find_field(input: &Json, path: &str) -> Option<Json> {
    let mut text = input.as_str();
    for name in path.split('.').skip(1) {
        let fields: HashMap<String, &RawValue> = serde_json::from_str(text).ok()?;
        text = fields.get(name)?.get();
    }
    text.parse().ok()
}

/// A run in a wait queue. A limiter has a queue under its own id, and each run that may delegate a
/// permit has a queue of its waiting descendants under the run's id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WaitQueueEntry {
    pub ready_at: Millis,
    pub sequence_number: u64,
    pub run_id: Id,
    pub dispatch_number: u32,
}

impl WaitQueueEntry {
    pub(crate) fn encode(&self, queue_id: Id) -> Bytes {
        let fields = [
            &queue_id.as_bytes()[..],
            &self.ready_at.to_be_bytes(),
            &self.sequence_number.to_be_bytes(),
            self.run_id.as_bytes(),
            &self.dispatch_number.to_be_bytes(),
        ];
        fields.concat().into()
    }

    pub fn decode(entry: &[u8]) -> Option<Self> {
        let mut remainder = entry.get(size_of::<Id>()..)?;
        let ready_at = remainder.try_get_u64().ok()?;
        let sequence_number = remainder.try_get_u64().ok()?;
        let (id_bytes, mut remainder) = remainder.split_first_chunk()?;
        let dispatch_number = remainder.try_get_u32().ok()?;
        Some(Self { ready_at, sequence_number, run_id: Id::from_bytes(*id_bytes), dispatch_number })
    }
}

/// A permit that a limiter has granted to a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LimiterPermit {
    pub run_id: Id,
    pub dispatch_number: u32,
    /// The ancestor that delegated its permit. `None` if the permit counts against the limit
    /// itself.
    pub delegator_id: Option<Id>,
    /// The delegator's offer for which the permit was granted.
    #[serde(default)]
    pub offer_number: u32,
}

/// The record of a limiter. A concurrency permit lasts until its run ends, and a rate permit until
/// its run is claimed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LimiterState {
    pub limiter: Option<LimiterId>,
    /// In the order in which they were granted.
    pub permits: Vec<LimiterPermit>,
    /// When a rate limit admits the next run: the theoretical arrival time of the GCRA.
    pub next_admission_micros: u64,
}

/// How a run that holds a concurrency permit shares it with its descendants.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PermitDelegation {
    /// The run is in a wait with no timeout, so a descendant may use the permit.
    pub is_offered: bool,
    /// Counts offers. It fences an admission that was decided for an earlier offer.
    pub offer_number: u32,
    /// The descendant to which the permit was last delegated.
    pub delegate_id: Option<Id>,
}

/// A run's progress through its limiters: first its concurrency limit, then its rate limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AdmissionState {
    /// The id of its concurrency limiter.
    pub limit_key: Option<Id>,
    pub has_rate_limit: bool,
    /// When the run became, or will become, ready. Wait queues are ordered by this, and then by
    /// `sequence_number`.
    pub ready_at: Millis,
    /// The submission order: a timestamp in the high bits, and a counter in the low bits.
    pub sequence_number: u64,
    pub stage: AdmissionStage,
}

/// The limiter that a run must pass next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AdmissionStage {
    #[serde(rename = "Key")]
    ConcurrencyLimit,
    #[serde(rename = "Rate")]
    RateLimit,
    #[serde(rename = "Through")]
    Admitted,
}

impl AdmissionState {
    /// The low bits of a sequence number, which order the submissions within one millisecond.
    const COUNTER_BITS: u32 = 20;

    pub fn new(limit_key: Option<Id>, has_rate_limit: bool, sequence_number: u64) -> Self {
        let stage = match limit_key {
            Some(_) => AdmissionStage::ConcurrencyLimit,
            None => AdmissionStage::RateLimit,
        };
        let ready_at = sequence_number >> Self::COUNTER_BITS;
        Self { limit_key, has_rate_limit, ready_at, sequence_number, stage }
    }

    /// Adds to `current` the limiters that `required` has and it lacks. Returns `None` if it lacks
    /// none.
    pub fn merge(current: Option<Self>, required: Self) -> Option<Self> {
        let Some(current) = current else { return Some(required) };
        let has_rate_limit = current.has_rate_limit || required.has_rate_limit;
        if required.limit_key.is_some() && required.limit_key != current.limit_key {
            Some(Self {
                limit_key: required.limit_key,
                has_rate_limit,
                stage: AdmissionStage::ConcurrencyLimit,
                ..current
            })
        } else if has_rate_limit != current.has_rate_limit {
            Some(Self { has_rate_limit, stage: AdmissionStage::RateLimit, ..current })
        } else {
            None
        }
    }

    /// Returns the lowest sequence number of the millisecond `now`.
    pub fn get_first_sequence_number(now: Millis) -> u64 {
        now << Self::COUNTER_BITS
    }
}

impl Run {
    /// Returns the id of the run's concurrency limiter, if it has one.
    pub fn get_limit_key(&self) -> Option<Id> {
        self.metadata().admission?.limit_key
    }

    /// Whether the run is in the wait queue of its concurrency limiter.
    pub fn is_waiting_for_permit(&self) -> bool {
        let stage = self.metadata().admission.map(|admission| admission.stage);
        self.status == Status::Pending && stage == Some(AdmissionStage::ConcurrencyLimit)
    }

    /// Returns the number of the run's open offer to delegate its permit.
    pub fn get_open_offer(&self) -> Option<u32> {
        let delegation = self.metadata().delegation?;
        (delegation.is_offered && !self.status.is_final()).then_some(delegation.offer_number)
    }

    /// Returns the descendant to which the run last delegated its permit.
    pub(crate) fn get_delegate_id(&self) -> Option<Id> {
        self.metadata().delegation?.delegate_id
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limit_key_depends_on_the_value_at_the_per_path() {
        let derive_key = |per: Option<&str>, input: &str| {
            Limit::new(1, per).derive_limit_key("a", &input.parse().unwrap())
        };
        let derive_id_key = |input| derive_key(Some("input.who.id"), input);
        assert_eq!(
            derive_id_key(r#"{"who":{"id":7},"n":1}"#),
            derive_id_key(r#"{"who":{"id":"7"}}"#)
        );
        assert_ne!(derive_id_key(r#"{"who":{"id":7}}"#), derive_id_key(r#"{"who":{"id":8}}"#));
        assert_eq!(derive_id_key("[]"), derive_id_key(r#"{"who":{}}"#));
        assert_eq!(derive_key(None, "1"), derive_key(None, "2"));
        assert_ne!(derive_key(Some("input"), "1"), derive_key(Some("input"), "2"));
    }
}
