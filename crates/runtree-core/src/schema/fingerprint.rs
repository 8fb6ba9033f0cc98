//! The derivation of child ids. They are deterministic, so that a parent's next attempt finds the
//! children that an earlier attempt created.

use super::Run;
use crate::types::{ChildKind, Id, Json, When, hash_parts};

/// The leading timestamp bytes that a child's id copies from its parent's, so that a run tree is
/// stored together.
const INHERITED_PREFIX_BYTES: usize = 5;

/// A digest that matches a child across its parent's attempts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ChildFingerprint([u8; 16]);

impl ChildFingerprint {
    /// Hashes `kind`, `when`, `activity`, and `key` if there is one, or else `input`.
    pub fn new(
        kind: ChildKind,
        when: When,
        activity: &str,
        key: Option<&str>,
        input: &Json,
    ) -> Self {
        match key {
            Some(key) => Self::from_text(kind, when, activity, true, key),
            None => Self::from_text(kind, when, activity, false, &input.to_canonical_text()),
        }
    }

    /// Like [`ChildFingerprint::new`], but also matches the children that `parent` created under
    /// format 1.
    pub fn for_parent(
        parent: &Run,
        (kind, when): (ChildKind, When),
        activity: &str,
        key: Option<&str>,
        input: &Json,
    ) -> Self {
        if key.is_none() && parent.metadata().has_format_1_child_ids {
            return Self::from_text(kind, when, activity, false, &input.to_format_1_text());
        }
        Self::new(kind, when, activity, key, input)
    }

    fn from_text(kind: ChildKind, when: When, activity: &str, is_key: bool, text: &str) -> Self {
        let header = [kind as u8, when as u8, is_key.into()];
        Self(hash_parts([&header[..], activity.as_bytes(), text.as_bytes()]))
    }
}

impl Id {
    /// Derives the id of this run's child, in the same shard. `index` counts the earlier children
    /// with the same `fingerprint`.
    pub fn derive_child_id(self, fingerprint: ChildFingerprint, index: u32) -> Self {
        let mut bytes = hash_parts([&self.as_bytes()[..], &fingerprint.0, &index.to_be_bytes()]);
        bytes[..INHERITED_PREFIX_BYTES].copy_from_slice(&self.as_bytes()[..INHERITED_PREFIX_BYTES]);
        Self::from_custom_bytes(bytes).with_shard(self.shard())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_fingerprint(input: &str, key: Option<&str>) -> ChildFingerprint {
        ChildFingerprint::new(ChildKind::Start, When::Success, "a", key, &input.parse().unwrap())
    }

    #[test]
    fn fingerprint_ignores_field_order_and_prefers_the_key_to_the_input() {
        assert_eq!(
            build_fingerprint(r#"{"a":1,"b":2}"#, None),
            build_fingerprint(r#"{"b":2, "a":1}"#, None)
        );
        assert_ne!(build_fingerprint("1", None), build_fingerprint("2", None));
        assert_eq!(build_fingerprint("1", Some("k")), build_fingerprint("2", Some("k")));
        assert_ne!(build_fingerprint("1", Some("1")), build_fingerprint("1", None));
    }

    #[test]
    fn child_id_is_in_the_shard_of_its_parent() {
        let fingerprint = build_fingerprint("1", None);
        for parent_id in [Id::generate(1, 2, 7), Id::from_name_parts(&["a", "key"])] {
            let child_ids = [0, 1].map(|index| parent_id.derive_child_id(fingerprint, index));
            assert_ne!(child_ids[0], child_ids[1]);
            assert_eq!(child_ids.map(Id::shard), [parent_id.shard(); 2]);
        }
    }
}
