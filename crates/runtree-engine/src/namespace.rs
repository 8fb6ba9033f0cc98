//! This process's cache of the namespace's metadata: its format marker and settings.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use runtree_core::{
    Id, NamespaceSettings,
    schema::{
        ABSENT_VERSION, FORMAT_VERSION, RecordKey, RecordKind, Version, check_format_version,
        decode_record, decode_versioned_record,
    },
    transaction::ReplaceRecords,
};
use runtree_storage::StateStore;
use tokio::sync::watch;

use crate::{Result, committer::Committer};

/// The maximum delay before this process sees another process's change.
pub const REFRESH_INTERVAL: Duration = Duration::from_secs(2);

pub struct Namespace {
    store: Arc<dyn StateStore>,
    committer: Arc<Committer>,
    /// This process's explicit settings.
    own_settings: NamespaceSettings,
    stored_settings: Mutex<NamespaceSettings>,
    max_payload: AtomicUsize,
    /// The version of the format marker. It changes if the store loses all of its data.
    pub generation: watch::Sender<Version>,
}

fn get_marker_key() -> RecordKey {
    RecordKind::Format.to_key(Id::default())
}

impl Namespace {
    pub fn new(
        store: Arc<dyn StateStore>,
        committer: Arc<Committer>,
        own_settings: NamespaceSettings,
    ) -> Self {
        Self {
            store,
            committer,
            own_settings,
            stored_settings: Mutex::default(),
            max_payload: own_settings.get_max_payload().into(),
            generation: watch::Sender::new(ABSENT_VERSION),
        }
    }

    /// Reads the settings and the format marker, which it creates in a new namespace. Returns the
    /// format of the data, and fails if that is newer than this release supports.
    pub async fn refresh(&self) -> Result<u32> {
        loop {
            let records =
                self.store.read_records(&[get_marker_key(), NamespaceSettings::get_key()]).await?;
            let Some(marker) = &records[0] else {
                self.write_format_marker(ABSENT_VERSION).await?;
                continue;
            };
            let (version, data_format) = decode_versioned_record(marker)?;
            check_format_version(data_format)?;
            let stored = records[1].as_deref().map(decode_record).transpose()?;
            self.set_stored_settings(stored.unwrap_or_default());
            self.generation
                .send_if_modified(|current| std::mem::replace(current, version) != version);
            return Ok(data_format);
        }
    }

    pub async fn refresh_periodically(self: Arc<Self>, interval: Duration) {
        loop {
            tokio::time::sleep(interval).await;
            // The callers that need the store report its failure.
            let _ = self.refresh().await;
        }
    }

    /// Sets the marker to the current format, if it still has `expected_version`.
    pub async fn write_format_marker(&self, expected_version: Version) -> Result<()> {
        let key = get_marker_key();
        let mut command = ReplaceRecords::default();
        command.expect_version(key, expected_version).put_record(key, &u32::from(FORMAT_VERSION));
        self.committer.commit_with_timeout(key.id.shard(), command).await.map(drop)
    }

    pub fn set_stored_settings(&self, settings: NamespaceSettings) {
        *self.stored_settings.lock() = settings;
        self.max_payload.store(settings.or(self.own_settings).get_max_payload(), Relaxed);
    }

    pub fn get_stored_settings(&self) -> NamespaceSettings {
        *self.stored_settings.lock()
    }

    pub fn get_own_settings(&self) -> NamespaceSettings {
        self.own_settings
    }

    pub fn get_max_payload(&self) -> usize {
        self.max_payload.load(Relaxed)
    }
}
