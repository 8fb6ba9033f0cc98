//! Digests of JSON values, and the idempotency keys that store them.

use serde::{Deserialize, Serialize};

use super::names::id_prefix;
use crate::types::{Id, Json};

impl Json {
    /// Hashes the canonical text with a prefix, so that the result never equals the format 1 digest
    /// of any value.
    pub fn compute_digest(&self) -> Id {
        Id::from_name_parts(&[id_prefix::VALUE_DIGEST, &self.to_canonical_text(), ""])
    }

    pub(crate) fn compute_format_1_digest(&self) -> Id {
        Id::from_name_parts(&[&self.to_format_1_text()])
    }
}

/// The idempotency key of a run or an inbox item.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdempotencyKey {
    pub text: String,
    /// The digest of the input with which the key was first used.
    pub input_digest: Id,
}

impl IdempotencyKey {
    pub fn new(text: String, input: &Json) -> Self {
        Self { text, input_digest: input.compute_digest() }
    }

    /// Whether `stored_digest`, of either format, is the digest of `input`, which must be the input
    /// that this key was created with.
    pub(crate) fn matches_digest(&self, stored_digest: Id, input: &Json) -> bool {
        stored_digest == self.input_digest || stored_digest == input.compute_format_1_digest()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_json(text: &str) -> Json {
        text.parse().unwrap()
    }

    #[test]
    fn numbers_beyond_f64_precision_have_different_digests() {
        for (first, second) in [
            ("1267650600228229401496703205377", "1267650600228229401496703205378"),
            ("1267650600228229401496703205377", "1.2676506002282294e30"),
            ("0.10000000000000000001", "0.1"),
            ("1e-400", "0.0"),
        ] {
            let [first, second] =
                [first, second].map(|id| parse_json(&format!(r#"{{"id":[{id}]}}"#)));
            assert_eq!(first.compute_format_1_digest(), second.compute_format_1_digest());
            assert_ne!(first.compute_digest(), second.compute_digest());
        }
    }
}
