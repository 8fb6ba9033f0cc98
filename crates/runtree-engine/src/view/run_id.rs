//! The typed id of a run.

use std::{fmt, hash::Hash, marker::PhantomData, str::FromStr};

use runtree_core::{Id, Json, Problem};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The id of a run whose output is an `O`. It is written as a UUID.
pub struct RunId<O = Json>(pub(crate) Id, PhantomData<fn() -> O>);

impl<O> RunId<O> {
    pub(crate) fn new(id: Id) -> Self {
        Self(id, PhantomData)
    }

    /// Wraps an id of `runtree-core`.
    pub fn from_raw(id: Id) -> Self {
        Self::new(id)
    }

    /// The id as `runtree-core` represents it.
    pub fn to_raw(self) -> Id {
        self.0
    }

    /// The same id, for an output of another type.
    pub fn cast<T>(self) -> RunId<T> {
        RunId::new(self.0)
    }
}

impl<O> Clone for RunId<O> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<O> Copy for RunId<O> {}

impl<O, T> PartialEq<RunId<T>> for RunId<O> {
    fn eq(&self, other: &RunId<T>) -> bool {
        self.0 == other.0
    }
}

impl<O> Eq for RunId<O> {}

impl<O> Hash for RunId<O> {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl<O> fmt::Display for RunId<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<O> fmt::Debug for RunId<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl<O> FromStr for RunId<O> {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        text.parse().map(Self::new)
    }
}

impl<O> Serialize for RunId<O> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}

impl<'de, O> Deserialize<'de> for RunId<O> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Id::deserialize(deserializer).map(Self::new)
    }
}

#[cfg(feature = "openapi")]
impl utoipa::ToSchema for RunId {}

#[cfg(feature = "openapi")]
impl utoipa::PartialSchema for RunId {
    fn schema() -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
        use utoipa::openapi::{ObjectBuilder, SchemaFormat, Type};
        let text = ObjectBuilder::new().schema_type(Type::String).description(Some("A run's id."));
        text.format(Some(SchemaFormat::Custom("uuid".into()))).into()
    }
}
