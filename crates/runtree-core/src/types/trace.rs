//! W3C trace context.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Id, Millis};

/// The W3C specification asks that this much of a `tracestate` header be propagated.
const MAX_TRACESTATE_BYTES: usize = 512;
const SAMPLED_FLAG: u8 = 1;
const INVALID_VERSION: u128 = 0xff;

/// The W3C trace context of a span. A run stores the context of the span that submitted it. Fields
/// are stored by position.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trace {
    pub trace_id: u128,
    pub span_id: u64,
    pub flags: u8,
    /// The `tracestate` header.
    pub state: Option<Arc<str>>,
    /// When a sampled run entered its current status.
    pub status_changed_at: Millis,
}

impl Trace {
    /// Drops `state` if it is empty, too long or not printable ASCII.
    pub fn new(trace_id: u128, span_id: u64, flags: u8, state: &str) -> Self {
        let is_valid_state = state.bytes().all(|byte| matches!(byte, b' '..=b'~'))
            && (1..=MAX_TRACESTATE_BYTES).contains(&state.len());
        let state = is_valid_state.then(|| state.into());
        Self { trace_id, span_id, flags, state, status_changed_at: 0 }
    }

    /// Returns `None` for a malformed `traceparent`, which the specification says to ignore.
    pub fn parse(traceparent: &str, tracestate: &str) -> Option<Self> {
        let mut fields = traceparent.trim().split('-');
        let version = parse_hex_field(fields.next()?, 2)?;
        let trace_id = parse_hex_field(fields.next()?, 32)?;
        let span_id = parse_hex_field(fields.next()?, 16)?;
        let flags = parse_hex_field(fields.next()?, 2)?;
        // Only later versions may append fields.
        let has_unexpected_fields = version == 0 && fields.next().is_some();
        if version == INVALID_VERSION || trace_id == 0 || span_id == 0 || has_unexpected_fields {
            return None;
        }
        Some(Self::new(trace_id, span_id as u64, flags as u8, tracestate.trim()))
    }

    /// Derives the context of an untraced run from its ids, so that it needs no storage.
    pub fn from_run_ids(root_id: Id, run_id: Id) -> Self {
        let trace_id = u128::from(hash_id(root_id, 1)) << 64 | u128::from(hash_id(root_id, 2));
        Self::new(trace_id, hash_id(run_id, 0), 0, "")
    }

    /// Derives the span id of an attempt, so that the process that reclaims a lost attempt can
    /// record its span.
    pub fn derive_attempt_span_id(run_id: Id, attempt: u32) -> u64 {
        hash_id(run_id, 2 + u64::from(attempt))
    }

    pub fn is_sampled(&self) -> bool {
        self.flags & SAMPLED_FLAG != 0
    }

    pub fn to_traceparent(&self) -> String {
        format!("00-{:032x}-{:016x}-{:02x}", self.trace_id, self.span_id, self.flags)
    }
}

fn parse_hex_field(field: &str, digit_count: usize) -> Option<u128> {
    if field.len() != digit_count || !field.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return None;
    }
    u128::from_str_radix(field, 16).ok()
}

/// Hashes `id` to a non-zero value with uniformly distributed bits, which a ratio sampler needs.
fn hash_id(id: Id, salt: u64) -> u64 {
    let bits = u128::from_be_bytes(*id.as_bytes());
    let high_hash = mix_bits((bits >> 64) as u64 ^ mix_bits(salt));
    mix_bits(high_hash ^ bits as u64).max(1)
}

/// The finalizer of SplitMix64.
fn mix_bits(mut bits: u64) -> u64 {
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    const VALID: &str = "00-0123456789abcdef0123456789abcdef-00000000000000a1-01";

    #[test]
    fn valid_traceparent_round_trips_and_malformed_is_ignored() {
        assert_eq!(Trace::parse(VALID, "").unwrap().to_traceparent(), VALID);
        assert!(Trace::parse(&format!("01{}-later", &VALID[2..]), "").is_some());
        assert_eq!(Trace::parse(VALID, "a=b\0").unwrap().state, None);
        let zero_span_id = VALID.replace("a1", "00");
        let extra_field = format!("{VALID}-x");
        let invalid_version = format!("ff{}", &VALID[2..]);
        for header in ["", &VALID[..54], &extra_field, &invalid_version, &zero_span_id] {
            assert_eq!(Trace::parse(header, ""), None, "{header}");
        }
    }

    #[test]
    fn derived_trace_ids_are_uniformly_distributed() {
        let sampled_count = (0..1_000)
            .map(|index| Id::generate(1, index, 0))
            .filter(|id| (Trace::from_run_ids(*id, *id).trace_id as u64) < u64::MAX / 10)
            .count();
        assert!((70..130).contains(&sampled_count));
    }
}
