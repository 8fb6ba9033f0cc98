//! The set of runs of a process that executes only the runs that it submits, and their descendants.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use parking_lot::Mutex;
use runtree_core::{
    Id, Inbox, Run,
    schema::{Queue, RunBatchMessage, decode_record},
    types::HashSet,
};
use tokio::sync::{Notify, OnceCell};

/// Set once if the process executes only its own runs.
pub type SharedScope = Arc<OnceLock<RunScope>>;

pub struct RunScope {
    /// These runs and their descendants are in the scope.
    members: Mutex<HashSet<Id>>,
    activities: HashSet<Arc<str>>,
    /// An existing run was added, so outbox entries that were skipped may be in the scope.
    pub needs_rescan: AtomicBool,
    /// Notified when a run in the scope may have become pending.
    pub changed: Notify,
    /// The worker is stopping, so runs are published for others.
    pub is_closed: AtomicBool,
    /// The inboxes that the process declares. They enter the catalog only if it uses one.
    pub inboxes: Vec<Inbox>,
    pub inboxes_published: OnceCell<()>,
}

impl RunScope {
    pub fn new(activities: HashSet<Arc<str>>, inboxes: Vec<Inbox>) -> Self {
        Self {
            members: Mutex::default(),
            activities,
            needs_rescan: false.into(),
            changed: Notify::new(),
            is_closed: false.into(),
            inboxes,
            inboxes_published: OnceCell::new(),
        }
    }

    pub fn contains(&self, run: &Run) -> bool {
        let members = self.members.lock();
        let parent = run.parent.map(|parent_ref| parent_ref.id);
        [run.id, run.get_root_id()].iter().chain(&parent).any(|id| members.contains(id))
    }

    /// Adds a run to the scope. `may_exist` is true if it may have been created already, as with an
    /// idempotency key.
    pub fn add_run(&self, id: Id, may_exist: bool) {
        if self.members.lock().insert(id) && may_exist {
            self.needs_rescan.store(true, Relaxed);
            self.changed.notify_one();
        }
    }

    /// Makes sure that the descendants of a run in the scope are in it too.
    pub fn add_descendants_of(&self, run: &Run) {
        let mut members = self.members.lock();
        if !members.contains(&run.get_root_id()) {
            members.insert(run.id);
        }
    }

    pub fn list_shards(&self) -> HashSet<runtree_core::Shard> {
        self.members.lock().iter().map(|id| id.shard()).collect()
    }

    /// Whether this process executes all runs of a message, which then need not be published.
    pub fn takes_message(&self, queue: &Queue, message: &RunBatchMessage) -> bool {
        self.changed.notify_one();
        let is_in_scope =
            |record: &bytes::Bytes| decode_record(record).is_ok_and(|run| self.contains(&run));
        !self.is_closed.load(Relaxed)
            && self.activities.contains(&queue.activity)
            && message.records.iter().all(is_in_scope)
    }
}
