//! Value types that every layer uses.

mod canonical_json;
mod definition;
mod definition_settings;
mod duration;
mod hash;
mod id;
mod json;
pub mod limits;
mod problem;
mod status;
mod string_enum;
mod time;
mod trace;

pub use definition::{Definition, get_name_scope};
pub use definition_settings::{FlowPlan, KeepActive, Limit, OnInputChange, Rate, Retries};
pub use duration::{HumanDuration, format_rate, format_retention, parse_duration, parse_rate};
pub use hash::{HashMap, HashSet, SeededState};
pub(crate) use id::hash_parts;
pub use id::{Id, SHARD_COUNT, Shard};
pub use json::Json;
pub use problem::{Code, Problem, format_choices, format_suggestion};
pub use status::{ChildKind, Failure, FailureKind, Progress, Status, When};
pub(crate) use string_enum::string_enum;
pub(crate) use time::HOUR_MS;
pub use time::{Millis, to_millis};
pub use trace::Trace;
