//! Finds inputs that differ only in which fields are present.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

use crate::types::{HashMap, Id, Json, hash_parts};

/// A JSON value, flattened to the digests of each path and of the value there. An object's value is
/// only its type, and an array's is its length.
#[derive(Default)]
pub(super) struct InputFields(BTreeMap<Id, Id>);

/// The sorted paths of an input.
type Shape = Vec<Id>;

fn hash_bytes(parts: [&[u8]; 2]) -> Id {
    Id::from_bytes(hash_parts(parts))
}

impl InputFields {
    pub fn new(input: &Json) -> Self {
        let mut fields = Self::default();
        fields.add_value(Id::default(), &input.to_canonical_text());
        fields
    }

    fn add_value(&mut self, path: Id, text: &str) {
        let mut add_member = |name: &[u8], value: &RawValue| {
            self.add_value(hash_bytes([path.as_bytes(), name]), value.get());
        };
        let digest = if text.starts_with('{') {
            let members: BTreeMap<String, &RawValue> =
                serde_json::from_str(text).unwrap_or_default();
            members.iter().for_each(|(name, value)| add_member(name.as_bytes(), value));
            hash_bytes([b"object", b""])
        } else if text.starts_with('[') {
            let items: Vec<&RawValue> = serde_json::from_str(text).unwrap_or_default();
            (0_u64..).zip(&items).for_each(|(index, item)| add_member(&index.to_be_bytes(), item));
            hash_bytes([b"array", &items.len().to_be_bytes()])
        } else {
            hash_bytes([b"scalar", text.as_bytes()])
        };
        self.0.insert(path, digest);
    }

    fn get_shape(&self) -> Shape {
        self.0.keys().copied().collect()
    }

    /// Hashes the values at those of `paths` that this input has.
    fn hash_projection(&self, paths: &[Id]) -> Id {
        let values = paths.iter().filter_map(|path| self.0.get(path));
        Id::from_bytes(hash_parts(values.map(|value| &value.as_bytes()[..])))
    }
}

/// Numbered inputs, grouped by shape. A lookup is a hash join on the common paths, so its cost
/// depends on the number of shapes and not on the number of inputs.
#[derive(Default)]
pub(super) struct InputIndex {
    groups: BTreeMap<Shape, ShapeGroup>,
}

#[derive(Default)]
struct ShapeGroup {
    inputs: Vec<(usize, InputFields)>,
    /// For each shape that was looked up, the numbers of `inputs` by their projection onto it, in
    /// descending order.
    projections: HashMap<Shape, HashMap<Id, Vec<usize>>>,
}

impl InputIndex {
    /// Numbers must be inserted in ascending order, and before any lookup.
    pub fn insert(&mut self, number: usize, input: &Json) {
        let fields = InputFields::new(input);
        self.groups.entry(fields.get_shape()).or_default().inputs.push((number, fields));
    }

    /// Returns the lowest number whose input has other fields than `input`, and the same values in
    /// the common ones. Once `is_available` rejects a number, it must always do so.
    pub fn find(&mut self, input: &Json, is_available: impl Fn(usize) -> bool) -> Option<usize> {
        let fields = InputFields::new(input);
        let shape = fields.get_shape();
        let other_groups = self.groups.iter_mut().filter(|(other_shape, _)| **other_shape != shape);
        let find_in_group = |(other_shape, group): (&Shape, &mut ShapeGroup)| {
            let projections = group.projections.entry(shape.clone()).or_insert_with(|| {
                let mut projections = HashMap::<Id, Vec<usize>>::default();
                for (number, other) in group.inputs.iter().rev() {
                    projections.entry(other.hash_projection(&shape)).or_default().push(*number);
                }
                projections
            });
            let numbers = projections.get_mut(&fields.hash_projection(other_shape))?;
            while numbers.pop_if(|number| !is_available(*number)).is_some() {}
            numbers.last().copied()
        };
        other_groups.filter_map(find_in_group).min()
    }
}
