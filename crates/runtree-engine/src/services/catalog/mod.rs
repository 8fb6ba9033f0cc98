//! The catalog: resolves activities by name or UUID, through a read-through cache with a TTL.

mod routing_table;
mod write;

use std::{
    borrow::Cow,
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use runtree_core::{
    Code, Definition, FlowPlan,
    catalog::{
        CatalogRecord, Definitions, WriteSource, build_search_path, find_activity,
        find_external_activity, find_latest_record, normalize_definition, resolve_activity,
    },
    limits,
    schema::RecordKind,
    types::{HashMap, HashSet},
};
use tokio::time::Instant;

pub use self::routing_table::{ActiveTrigger, RoutingTable};
use super::ingress_queues::IngressQueues;
use crate::{Result, engine::Engine};

/// How long the cache serves hits, which bounds how long a changed definition goes unnoticed. A
/// lookup that fails reads the state store again before it reports an error.
const CACHE_TTL: Duration = Duration::from_secs(2);
/// A lookup of more addresses gives no spelling suggestions, since each suggestion costs a
/// comparison with every name in the catalog.
const MAX_ADDRESSES_WITH_SUGGESTIONS: usize = 256;

type ActivityRecord = CatalogRecord<Definition>;

/// The activity records that are neither removed nor provisional.
struct ActivityCache {
    read_at: Instant,
    /// Newest first.
    records: Arc<[ActivityRecord]>,
}

/// The activity that a request is for.
#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "a box would cost an allocation for each submission")]
pub enum ActivityTarget {
    /// A definition that the caller supplies.
    Defined(Definition),
    /// A name or UUID to look up in the catalog.
    Named(String),
}

impl ActivityTarget {
    /// The name as the caller wrote it, before any scope is applied.
    pub fn get_written_name(&self) -> &str {
        match self {
            Self::Defined(Definition { name, .. }) | Self::Named(name) => name,
        }
    }
}

/// Reads, caches and writes the definitions of activities, inboxes and triggers.
pub struct Catalog {
    engine: Arc<Engine>,
    ingress_queues: Arc<IngressQueues>,
    activity_cache: Mutex<Option<ActivityCache>>,
    /// Refreshed with `activity_cache`. Used only to enforce limits and to follow renames.
    provisional_records: Mutex<Vec<ActivityRecord>>,
    /// The definitions passed to [`Catalog::define_locally`].
    local_definitions: Mutex<Vec<Definition>>,
    routing_table_cache: Mutex<Option<Arc<RoutingTable>>>,
    /// The arguments of each [`Catalog::register_definitions`], replayed after a loss of data.
    registrations: Mutex<Vec<(Definitions, Option<SystemTime>)>>,
}

impl Catalog {
    pub fn new(engine: Arc<Engine>, ingress_queues: Arc<IngressQueues>) -> Self {
        Self {
            engine,
            ingress_queues,
            activity_cache: Mutex::default(),
            provisional_records: Mutex::default(),
            local_definitions: Mutex::default(),
            routing_table_cache: Mutex::default(),
            registrations: Mutex::default(),
        }
    }

    fn list_provisional_definitions(&self) -> Vec<Definition> {
        self.provisional_records.lock().iter().map(|record| record.definition.clone()).collect()
    }

    fn invalidate_cache(&self) {
        *self.activity_cache.lock() = None;
    }

    /// Returns the registered activities and the local definitions, sorted by name.
    pub async fn list_activities(&self) -> Result<Vec<Definition>> {
        let records = self.get_activity_records(Duration::ZERO).await?;
        let mut activities: Vec<_> =
            records.iter().map(|record| record.definition.clone()).collect();
        activities.extend(self.local_definitions.lock().iter().cloned());
        activities.sort_by(|left, right| left.name.cmp(&right.name));
        activities.dedup_by(|left, right| left.name == right.name);
        Ok(activities)
    }

    /// Lets this process address `activity` by name or UUID before any worker has registered it.
    pub fn define_locally(&self, activity: impl Into<Definition>) {
        self.local_definitions.lock().push(normalize_definition(activity));
    }

    /// Finds the activity whose name or UUID is `address`. An unqualified name is looked up in
    /// `scope` and then in each enclosing scope.
    pub async fn find_in_scope(&self, scope: &str, address: &str) -> Result<Definition> {
        limits::validate_name(address)?;
        let candidate_names = build_search_path(scope, address);
        let cached = self
            .select_cached_definition(|definitions| {
                candidate_names
                    .iter()
                    .find_map(|name| find_activity(definitions.iter().copied(), name))
            })
            .await?;
        if let Some(definition) = cached {
            return Ok(definition);
        }
        let records = self.get_activity_records(Duration::ZERO).await?;
        let local_definitions = self.local_definitions.lock();
        let definitions =
            records.iter().map(|record| &record.definition).chain(&*local_definitions);
        resolve_activity(definitions, scope, address).cloned()
    }

    /// Applies `select` to the cached and the local definitions, in order of precedence. The local
    /// ones come first in a process that executes only its own runs.
    async fn select_cached_definition(
        &self,
        select: impl for<'a> FnOnce(&[&'a Definition]) -> Option<&'a Definition>,
    ) -> Result<Option<Definition>> {
        let records = self.get_activity_records(CACHE_TTL).await?;
        let local_definitions = self.local_definitions.lock();
        let shared_definitions = records.iter().map(|record| &record.definition);
        let definitions: Vec<_> = if self.engine.scope.get().is_some() {
            local_definitions.iter().chain(shared_definitions).collect()
        } else {
            shared_definitions.chain(&*local_definitions).collect()
        };
        Ok(select(&definitions).cloned())
    }

    /// Finds the activity whose full name is `name`. The result may be stale by up to `CACHE_TTL`.
    pub async fn find_by_exact_name(&self, name: &str) -> Result<Option<Definition>> {
        self.select_cached_definition(|definitions| {
            definitions.iter().copied().find(|definition| definition.name == name)
        })
        .await
    }

    /// Resolves `target` in `scope`. An [`ActivityTarget::Defined`] resolves to its own definition,
    /// unless an activity of the same name in `scope` or an enclosing scope shadows it.
    pub async fn resolve_target<'a>(
        &self,
        target: &'a ActivityTarget,
        scope: &str,
    ) -> Result<Cow<'a, Definition>> {
        let supplied = match target {
            ActivityTarget::Named(name) => {
                return Box::pin(self.find_in_scope(scope, name)).await.map(Cow::Owned);
            }
            ActivityTarget::Defined(definition) => definition,
        };
        if scope.is_empty() && !supplied.name.starts_with('/') {
            return Ok(Cow::Borrowed(supplied));
        }
        let mut candidate_names = build_search_path(scope, &supplied.name);
        let mut definition = supplied.clone();
        definition.name = candidate_names.pop().unwrap_or_default();
        for name in candidate_names {
            if let Some(shadowing) = Box::pin(self.find_by_exact_name(&name)).await? {
                return Ok(Cow::Owned(shadowing));
            }
        }
        Ok(Cow::Owned(definition))
    }

    /// Returns the definitions that have a concurrency limit or a rate limit, by name.
    ///
    /// `expected_limiters` has `(activity name, is rate limiter)` pairs. If the cache lacks one of
    /// them, the state store is read again: a stale cache would admit every waiting run.
    pub async fn get_limited_definitions(
        &self,
        expected_limiters: HashSet<(&str, bool)>,
    ) -> Result<HashMap<String, Definition>> {
        let mut definitions = HashMap::default();
        for max_age in [CACHE_TTL, Duration::ZERO] {
            let records = self.get_activity_records(max_age).await?;
            let mut fallbacks = self.list_provisional_definitions();
            if self.engine.scope.get().is_some() {
                fallbacks.retain(|provisional| {
                    self.local_definitions.lock().iter().all(|local| local.name != provisional.name)
                });
                fallbacks.extend(self.local_definitions.lock().iter().cloned());
            }
            // Of two definitions with one name, the later one takes precedence.
            definitions = fallbacks
                .iter()
                .chain(records.iter().map(|record| &record.definition))
                .filter(|definition| definition.limit.is_some() || definition.rate.is_some())
                .map(|definition| (definition.name.clone(), definition.clone()))
                .collect();
            let has_limiter = |&(name, is_rate): &(&str, bool)| match definitions.get(name) {
                Some(definition) if is_rate => definition.rate.is_some(),
                Some(definition) => definition.limit.is_some(),
                None => false,
            };
            if expected_limiters.iter().all(has_limiter) {
                break;
            }
        }
        Ok(definitions)
    }

    /// Registers `definition` unless the catalog has its name. Coordinators read an activity's
    /// limits from the catalog, and workers its former names.
    pub async fn ensure_registered(&self, definition: &Definition) -> Result<()> {
        let has_same_name = |record: &ActivityRecord| record.definition.name == definition.name;
        if self.get_activity_records(CACHE_TTL).await?.iter().any(has_same_name) {
            return Ok(());
        }
        let definitions = Definitions::default().activity(definition.clone());
        if self.engine.scope.get().is_none() {
            self.write_registration(&definitions, None).await?;
        } else if !self.list_provisional_definitions().contains(definition) {
            self.write_definitions(&definitions, WriteSource::Provisional).await?;
        }
        Ok(())
    }

    /// Finds the `external` activity whose name or UUID is `address`. An error's suggestions
    /// disclose only `external` activities.
    pub async fn find_external(&self, address: &str) -> Result<Definition> {
        self.find_external_activities(HashSet::from_iter([address])).await?[address].clone()
    }

    /// Does [`Catalog::find_external`] for all of `addresses` together, so that the number of reads
    /// does not depend on their number.
    pub async fn find_external_activities(
        &self,
        addresses: HashSet<&str>,
    ) -> Result<HashMap<String, Result<Definition>>> {
        let mut results = HashMap::default();
        for max_age in [CACHE_TTL, Duration::ZERO] {
            let records = self.get_activity_records(max_age).await?;
            let local_definitions = self.local_definitions.lock();
            let definitions =
                records.iter().map(|record| &record.definition).chain(&*local_definitions);
            let should_suggest =
                max_age.is_zero() && addresses.len() <= MAX_ADDRESSES_WITH_SUGGESTIONS;
            results = addresses
                .iter()
                .map(|address| {
                    let result =
                        find_external_activity(definitions.clone(), address, should_suggest);
                    (address.to_string(), result)
                })
                .collect();
            if results.values().all(Result::is_ok) {
                break;
            }
        }
        Ok(results)
    }

    /// Returns the cached records, newest first. Refreshes a cache whose age has reached `max_age`.
    async fn get_activity_records(&self, max_age: Duration) -> Result<Arc<[ActivityRecord]>> {
        if let Some(cache) = &*self.activity_cache.lock()
            && cache.read_at.elapsed() < max_age
        {
            return Ok(cache.records.clone());
        }
        let mut records: Vec<ActivityRecord> =
            self.engine.reader.read_all_records(RecordKind::Activity).await?;
        records.retain(|record| !record.is_removed);
        let provisional_records = records.extract_if(.., |record| record.is_provisional).collect();
        *self.provisional_records.lock() = provisional_records;
        records.sort_by_key(|record| std::cmp::Reverse(record.recorded_at));
        let records = Arc::<[_]>::from(records);
        *self.activity_cache.lock() =
            Some(ActivityCache { read_at: Instant::now(), records: records.clone() });
        Ok(records)
    }

    /// Returns the first name that the UUID of `definition` had. Idempotency keys are hashed with
    /// it, so they survive a rename.
    pub async fn get_first_name(&self, definition: &Definition) -> Result<String> {
        let records = self.get_activity_records(CACHE_TTL).await?;
        let provisional_records = self.provisional_records.lock();
        let latest = find_latest_record(records.iter().chain(&*provisional_records), definition);
        Ok(latest.map_or(&definition.name, |record| &record.first_name).clone())
    }

    /// Returns `(former name, current name)` for each other name under which the catalog has the
    /// UUID of one of a worker's `activities`.
    pub async fn list_former_names(
        &self,
        activities: &[Definition],
    ) -> Result<Vec<(String, String)>> {
        let records = self.get_activity_records(CACHE_TTL).await?;
        let provisional_definitions = self.list_provisional_definitions();
        let mut renames = Vec::new();
        for stored in
            records.iter().map(|record| &record.definition).chain(&provisional_definitions)
        {
            if stored.id.is_none() || activities.iter().any(|activity| activity.name == stored.name)
            {
                continue;
            }
            if let Some(current) = activities.iter().find(|activity| activity.id == stored.id) {
                renames.push((stored.name.clone(), current.name.clone()));
            }
        }
        Ok(renames)
    }

    /// Returns `plan` with the full name of each activity, resolved in `scope`. An unknown activity
    /// is an error only if `is_strict`.
    pub async fn resolve_flow_plan(
        &self,
        plan: &FlowPlan,
        scope: &str,
        is_strict: bool,
    ) -> Result<FlowPlan> {
        let mut plan = plan.clone();
        if let Some(inbox) = &plan.inbox {
            self.get_routing_table_for_inbox(inbox).await?.get_inbox(inbox)?;
        }
        let before_hook = plan.before.clone();
        for name in plan.activity_names_mut() {
            match self.find_in_scope(scope, name).await {
                Ok(definition) => {
                    // A manual `before` hook is an approval step. Every other role needs code.
                    let is_before_hook = before_hook.as_ref() == Some(name);
                    if definition.flow.is_some() || (definition.manual && !is_before_hook) {
                        return Err(Code::InvalidSetting.with_message(format!(
                            "a flow cannot use `{name}` in this role, since it has no code; only \
                             `before` may be a manual activity, and no role may be a flow"
                        )));
                    }
                    *name = definition.name;
                }
                Err(error) if is_strict || error.code() != Code::UnknownActivity => {
                    return Err(error);
                }
                Err(_) => *name = name.trim_start_matches('/').into(),
            }
        }
        Ok(plan)
    }
}
