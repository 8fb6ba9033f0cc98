//! The stored strings. **Changing one makes existing data unreachable or changes derived ids.**
//!
//! The variant names that MessagePack stores are the exception: serde needs them as literals, so
//! they are in `#[serde(rename)]` attributes, and a test in this file pins them.

/// The suffix of the Redis key of each [`RecordKind`](super::RecordKind).
pub mod record {
    pub const RUN: &str = "runs";
    pub const INPUT: &str = "inputs";
    pub const OUTPUT: &str = "outputs";
    pub const CHILDREN: &str = "children";
    pub const LOG: &str = "logs";
    pub const IDEMPOTENCY_KEY: &str = "keys";
    pub const DEFERRED_EXCHANGE: &str = "parked";
    pub const WORKER: &str = "workers";
    pub const CLAIM_PERMISSION: &str = "permits";
    pub const ACTIVITY: &str = "activities";
    pub const FORMAT: &str = "format";
    pub const PARAMS: &str = "params";
    pub const LIMITER_STATE: &str = "books";
    pub const ITEM_SET: &str = "lots";
    pub const ITEM_PAGE: &str = "pages";
    pub const INBOX: &str = "inboxes";
    pub const TRIGGER: &str = "triggers";
    pub const ROUTING_VERSION: &str = "edition";
    pub const INBOX_ITEM: &str = "items";
    pub const TRIGGER_STATE: &str = "firings";
    pub const PUSH_COMMIT_MARKER: &str = "witnesses";
    pub const SETTINGS: &str = "settings";
    pub const EXCHANGE_LIMIT: &str = "exchange-limit";
    pub const JOURNAL: &str = "journal";
    pub const MAILBOX: &str = "mailboxes";
    pub const SIGNAL_VALUE: &str = "signal-values";
    pub const SIGNAL_KEYS: &str = "signal-keys";
}

/// The suffix of the Redis key of each [`Index`](super::Index).
pub mod index {
    pub const CREATED: &str = "created";
    pub const OUTBOX: &str = "outbox";
    pub const CLAIMED_ATTEMPTS: &str = "held";
    pub const TIMERS: &str = "timers";
    pub const DEFERRED_EXCHANGES: &str = "parking";
    pub const LIMITER_WAIT_QUEUES: &str = "lines";
    pub const LIMITER_CHECKS: &str = "gates";
    pub const INBOX_ITEMS: &str = "shelves";
    pub const CREATED_BY_ACTIVITY: &str = "by-activity";
    pub const FAILED: &str = "failed";
    pub const CANCELLED: &str = "cancelled";
    pub const WAITERS: &str = "waiters";
    pub const RESTARTABLE_RUNS: &str = "restartable";
    pub const DEADLOCK_CHECKS: &str = "deadlock-checks";
}

/// The name of each [`QueueClass`](super::QueueClass), which is part of a broker queue's name.
pub mod queue_class {
    pub const CHILDREN: &str = "children";
    pub const ROOTS: &str = "roots";
    pub const QUARANTINE: &str = "suspects";
}

/// The first part that is hashed for each kind of derived id.
pub mod id_prefix {
    pub const VALUE_DIGEST: &str = "value";
    pub const CONCURRENCY_LIMITER: &str = "limit";
    pub const RATE_LIMITER: &str = "rate";
    pub const PENDING_PARTITION: &str = "held";
    pub const DEAD_LETTER_PARTITION: &str = "aside";
    pub const INBOX_ITEM: &str = "item";
    pub const INBOX_ITEM_KEY: &str = "key";
    pub const TRIGGER: &str = "trigger";
    pub const RETRY: &str = "retry";
    pub const MAILBOX: &str = "mailbox";
}

/// The idempotency keys of a flow's children, from which their ids are derived.
pub mod child_key {
    pub const BEFORE_HOOK: &str = "before";
    /// Also the key of a batch's cleanup run.
    pub const AFTER_HOOK: &str = "after";
    /// Followed by the batch's number.
    pub const BATCH_PREFIX: &str = "assignment ";
    /// Followed by the number of the page that is requested from the flow's source.
    pub const PAGE_PREFIX: &str = "page ";
}

/// Follows a flow's name in the activity name of its batches.
pub const BATCH_ACTIVITY_SUFFIX: &str = " (assignment)";
/// Follows a flow's name in the name of the source activity that reads its item file.
pub const ITEM_SOURCE_SUFFIX: &str = " (items)";

#[cfg(test)]
mod tests {
    use serde::Serialize;

    use crate::{
        schema::{AdmissionStage, FinalizationPhase, FlowRole, FlowRun, VictimPriority},
        types::{FlowPlan, KeepActive},
    };

    #[track_caller]
    fn assert_stored_name(variant: impl Serialize, expected: &str) {
        let bytes = rmp_serde::to_vec(&variant).unwrap();
        let stored_name = match rmp_serde::from_slice(&bytes).unwrap() {
            serde_json::Value::Object(fields) => fields.keys().next().unwrap().clone(),
            value => value.as_str().unwrap().to_owned(),
        };
        assert_eq!(stored_name, expected);
    }

    #[test]
    fn enum_variants_keep_their_stored_names() {
        assert_stored_name(AdmissionStage::ConcurrencyLimit, "Key");
        assert_stored_name(AdmissionStage::RateLimit, "Rate");
        assert_stored_name(AdmissionStage::Admitted, "Through");
        assert_stored_name(FinalizationPhase::CancelChildren, "Stop");
        assert_stored_name(FinalizationPhase::AwaitCalls, "Await");
        assert_stored_name(FinalizationPhase::ReleaseQueued, "Release");
        assert_stored_name(VictimPriority::Never, "Never");
        assert_stored_name(VictimPriority::HoldsPermit, "HoldsPermit");
        assert_stored_name(VictimPriority::WaitsOnNonChild, "WaitsOnNonChild");
        assert_stored_name(KeepActive::Sequence, "sequence");
        assert_stored_name(KeepActive::Worker, "worker");
        let flow = FlowRun {
            plan: FlowPlan::new("a"),
            final_options: None,
            item_set_id: None,
            is_item_set_from_source: false,
            in_flight_run_ids: Vec::new(),
        };
        assert_stored_name(FlowRole::Flow(flow), "Flow");
        assert_stored_name(FlowRole::Batch { item_activity: "a".into() }, "Assignment");
        assert_stored_name(FlowRole::AfterHook, "After");
        assert_stored_name(FlowRole::BatchCleanup { item_activity: "a".into() }, "Leftovers");
    }
}
