//! The input, the options and the commands of a flow's own run.
//!
//! A flow's hooks, progress and finalization are handled by [`crate::lifecycle`], from the data
//! that [`FlowRun`](crate::schema::FlowRun) puts in the run's record.

mod input;
mod options;
mod source;
mod streaming;

pub use input::{
    FlowBatch, FlowInput, StoredItems, build_flow_input_for_item, build_flow_run,
    check_flow_definition, get_batch_activity_name, get_item_source_name, is_streaming_flow,
    reject_streaming_children,
};
pub use options::{FlowPolicy, OnFailure, merge_options};
pub use source::AttachItemSet;
pub use streaming::DispatchBatches;
