//! Notifications by topic, for changes to an inbox, a trigger or a mailbox. A notification is only a hint to
//! read the state store, which is authoritative.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use runtree_core::{Id, types::HashMap};
use tokio::sync::watch;

#[derive(Default)]
pub struct TopicNotifier(Arc<Senders>);

type Senders = Mutex<HashMap<Id, watch::Sender<()>>>;

pub struct TopicSubscription {
    id: Id,
    receiver: watch::Receiver<()>,
    senders: Arc<Senders>,
}

impl Drop for TopicSubscription {
    fn drop(&mut self) {
        let mut senders = self.senders.lock();
        // The receiver is dropped under the lock, so that one of two concurrent drops is the last.
        self.receiver = watch::Sender::new(()).subscribe();
        if senders.get(&self.id).is_some_and(watch::Sender::is_closed) {
            senders.remove(&self.id);
        }
    }
}

impl TopicNotifier {
    pub fn subscribe(&self, id: Id) -> TopicSubscription {
        let mut senders = self.0.lock();
        let receiver = senders.entry(id).or_insert_with(|| watch::Sender::new(())).subscribe();
        TopicSubscription { id, receiver, senders: self.0.clone() }
    }

    pub fn notify_topic(&self, id: Id) {
        if let Some(sender) = self.0.lock().get(&id) {
            sender.send_replace(());
        }
    }

    pub fn notify_all_topics(&self) {
        for sender in self.0.lock().values() {
            sender.send_replace(());
        }
    }
}

impl TopicSubscription {
    /// Discards earlier notifications. Call it before reading the state store.
    pub fn mark_seen(&mut self) {
        self.receiver.mark_unchanged();
    }

    /// Waits for a notification, for at most `timeout` in case one was lost.
    pub async fn wait_for_notification(&mut self, timeout: Duration) {
        let _ = tokio::time::timeout(timeout, self.receiver.changed()).await;
    }
}
