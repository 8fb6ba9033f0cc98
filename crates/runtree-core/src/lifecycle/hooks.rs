//! Acts on the hooks and the item set that a run's record declares.

use std::sync::Arc;

use super::{NewRun, new_run::ChildOptions};
use crate::{
    item_set::retain_item_set,
    schema::{ChildFingerprint, Hook, Run, RunMetadata, names::child_key},
    transaction::Transaction,
    types::{ChildKind, Json, When},
};

/// Sets the initial progress of a new `run`, retains its item set and queues its creation hook, for
/// those of the three that it has.
pub(crate) fn initialize_run(tx: &mut Transaction, run: &mut Run) {
    run.progress = run.get_initial_progress();
    retain_item_set(tx, run);
    if let Some(hook) = run.get_creation_hook() {
        queue_hook(tx, run, hook);
    }
}

/// Queues `hook` as a child of `run`, to be released whatever its final status.
pub(super) fn queue_hook(tx: &mut Transaction, run: &mut Run, hook: Hook) {
    let options = ChildOptions {
        kind: ChildKind::Queue,
        when: When::Always,
        attempt: None,
        is_detached: false,
    };
    let key = Some(child_key::AFTER_HOOK);
    let fingerprint = ChildFingerprint::new(options.kind, options.when, "", key, &Json::null());
    let scope = run.get_scope();
    let metadata = RunMetadata {
        flow_role: Some(hook.role),
        scope: (!scope.is_empty()).then(|| Arc::from(scope)),
        ..RunMetadata::default()
    };
    let new_run = NewRun {
        metadata: metadata.into_optional_box(),
        ..NewRun::new(run.id.derive_child_id(fingerprint, 0), hook.activity, Json::null())
    };
    // The read makes the commit check that the child does not exist yet.
    tx.read_run_expecting_absent(new_run.id);
    let child = new_run.create_child(tx, run, options);
    run.children.queued_count += 1;
    tx.write_run(child);
}
