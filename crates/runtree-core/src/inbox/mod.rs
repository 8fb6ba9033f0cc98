//! Inboxes: their definitions, their routing rules, and the commands that add and move items.
//!
//! Every inbox is in [`CATALOG_SHARD`], so that one commit can remove an item and create its run.

mod condition;
mod definition;
mod items;
mod push;
mod result;
mod routing;
mod rule_numbers;

pub use definition::{Inbox, Rule};
pub use items::{MoveItems, VersionedItem};
pub(crate) use items::{estimate_item_bytes, insert_item, try_remove_item};
pub use push::PushItems;
pub use result::{MoveOutcome, PushOutcome, RoutingResult};
pub use routing::Routing;

pub use crate::schema::{CATALOG_SHARD, InboxPartition, Item, get_routing_version_key};
