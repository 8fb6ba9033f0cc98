//! Detects a replay mismatch: a request for a child whose input has changed since an earlier
//! attempt, and which would therefore repeat that child's effect.

mod earlier_children;
mod input_fields;
mod resume;

pub use earlier_children::{ChildRequest, EarlierChildren, Mismatch, is_match_candidate};
pub use resume::ResumeRun;
