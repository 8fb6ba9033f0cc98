//! The results of the commands that write items.

/// The result of a command whose items were routed by the rules of one routing version.
#[derive(Debug, PartialEq, Eq)]
pub enum RoutingResult<T> {
    /// Has the result of each item.
    Applied(Vec<T>),
    /// The rules have changed since, and nothing was written.
    StaleRoutingVersion,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PushOutcome {
    Inserted,
    /// Its idempotency key was used before.
    Duplicate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MoveOutcome {
    Moved,
    /// Another command has consumed or changed the item since it was read.
    Conflict,
}
