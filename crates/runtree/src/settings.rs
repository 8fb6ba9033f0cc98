//! Settings and their parsing. Flags, environment variables and configuration files all go through
//! [`Settings::set`].

use std::{
    path::{Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use bytesize::ByteSize;
use runtree_core::{
    Code, NamespaceSettings, Problem, format_suggestion, limits, to_millis,
    types::{HumanDuration, parse_duration},
};
use runtree_engine::config::{EngineConfig, RuntimeOptions};

/// The namespace is a prefix of queue and exchange names, which AMQP limits to 255 bytes.
const MAX_NAMESPACE_BYTES: usize = 64;
/// With a shorter lease, an ordinary delay of a heartbeat would mark a worker as lost.
const MIN_LEASE: Duration = Duration::from_secs(1);
/// Leaves a caller time to read the result of a run.
const MIN_RETENTION: Duration = Duration::from_secs(1);
/// The lower bound of `max_bytes`. A smaller value is probably missing its unit.
const MIN_RETAINED_BYTES: u64 = 1 << 20;
/// A sanity bound, far above what one process can execute concurrently.
const MAX_SLOT_COUNT: usize = 1_000_000;

/// The location of the store, and the configuration of this process.
///
/// `retention`, `max_runs`, `max_bytes` and `max_payload` apply to the whole namespace and are
/// stored in it. A worker or coordinator that is given one of them stores it, unless a higher value
/// is already stored. To lower one, call [`Client::apply`](crate::Client::apply) with
/// [`Definitions::settings`](crate::Definitions::settings).
#[derive(Clone)]
#[non_exhaustive]
pub struct Settings {
    /// The URL of RabbitMQ. Set both this and `redis_url`, or neither to use the embedded store.
    pub amqp_url: Option<String>,
    /// The URL of Redis.
    pub redis_url: Option<String>,
    /// The number of Redis replicas that must acknowledge each commit. Default: 1 if the primary
    /// has had a replica, otherwise 0.
    pub redis_replicas: Option<u8>,
    /// The prefix of every key, queue and exchange, and the name of the embedded store's file. It
    /// has 1 to 64 ASCII letters, digits, `-` or `_`. Default: `runtree`.
    pub namespace: String,
    /// The directory of the embedded store, which is created if it is missing. Default: `.runtree`,
    /// only if the store already exists there.
    pub data: Option<PathBuf>,
    /// How long a worker keeps its runs after its last heartbeat. At least 1 s. Default: 15 s.
    pub lease: Duration,
    /// The timeout of a worker's graceful shutdown. Default: 25 s.
    pub grace: Duration,
    /// How long a run tree is retained after it has ended. At least 1 s. Default: 7 days.
    pub retention: Duration,
    /// The number of runs above which the oldest ended run trees are deleted early. Default:
    /// 1,000,000.
    pub max_runs: u64,
    /// The total size of ended runs, in bytes, above which the oldest run trees are deleted early.
    /// At least 1 MiB. Default: half of Redis's `maxmemory`, or 2 GiB if there is none.
    pub max_bytes: Option<u64>,
    /// How long a queued child is deferred before it is published to the deferred exchange in
    /// RabbitMQ. Default: 500 ms.
    pub park_after: Duration,
    /// The maximum size of an input or output in bytes, up to 8 MiB. Default: 1 MiB.
    pub max_payload: usize,
    /// The number of waiting parents at which a worker stops accepting root runs. At least 1.
    /// Default: 10,000.
    pub max_waiting: usize,
    /// The number of runs that a worker executes concurrently, from 1 to 1,000,000. Default: the
    /// worker's default, which is 256.
    pub slots: Option<usize>,
    /// Whether to accept a Redis server that evicts keys or has no append-only file. Default:
    /// `false`.
    pub allow_data_loss: bool,
    /// Whether the embedded store may be used. Default: `true`.
    pub allow_embedded: bool,
    /// The bearer token that the HTTP API requires. Default: none, which is allowed only on a
    /// loopback address.
    pub token: Option<String>,
    /// The URL at which a browser reaches Jaeger, for the dashboard's trace links. Default: none.
    pub jaeger_url: Option<String>,
    /// Whether to migrate a namespace that workers of an earlier release are still using, which
    /// locks those workers out. Default: `true`. The CLI enables it only in a worker or
    /// coordinator.
    pub allow_live_migration: bool,
    /// The names passed to [`Settings::set`]. These settings are explicit even at their default
    /// values.
    pub(crate) named_settings: Vec<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            amqp_url: None,
            redis_url: None,
            redis_replicas: None,
            namespace: "runtree".into(),
            data: None,
            lease: Duration::from_secs(15),
            grace: Duration::from_secs(25),
            retention: Duration::from_millis(NamespaceSettings::DEFAULT_RETENTION_MS),
            max_runs: NamespaceSettings::DEFAULT_MAX_RUNS,
            max_bytes: None,
            park_after: Duration::from_millis(500),
            max_payload: limits::DEFAULT_MAX_PAYLOAD_BYTES,
            max_waiting: 10_000,
            slots: None,
            allow_data_loss: false,
            allow_embedded: true,
            token: None,
            jaeger_url: None,
            allow_live_migration: true,
            named_settings: Vec::new(),
        }
    }
}

impl Settings {
    /// The directory of the embedded store if `data` is not set, relative to the working directory or to
    /// the configuration file.
    pub const DEFAULT_DATA_DIRECTORY: &str = ".runtree";

    /// Returns the path of the namespace's embedded store in `data_directory`.
    pub fn get_database_path(&self, data_directory: &Path) -> PathBuf {
        data_directory.join(format!("{}.db", self.namespace))
    }

    /// The names that [`Settings::set`] accepts. Each has an environment variable: `RUNTREE_`
    /// followed by the name in upper case.
    pub const NAMES: &[&str] = &[
        "amqp_url",
        "redis_url",
        "amqp_url_file",
        "redis_url_file",
        "token_file",
        "redis_replicas",
        "namespace",
        "data",
        "lease",
        "grace",
        "retention",
        "max_runs",
        "max_bytes",
        "park_after",
        "max_payload",
        "max_waiting",
        "slots",
        "allow_data_loss",
        "allow_embedded",
        "token",
        "jaeger_url",
    ];

    pub(crate) fn get_durability_options(&self) -> runtree_storage::DurabilityOptions {
        let Self { allow_data_loss, redis_replicas: replica_count, .. } = *self;
        runtree_storage::DurabilityOptions { allow_data_loss, replica_count }
    }

    pub(crate) fn build_engine_config(&self, runtime: RuntimeOptions) -> EngineConfig {
        EngineConfig {
            lease: self.lease,
            grace: self.grace,
            park_after: self.park_after,
            max_waiting: self.max_waiting,
            namespace_settings: self.get_namespace_settings(),
            may_lose_commits: self.allow_data_loss || self.redis_replicas == Some(0),
            allow_live_migration: self.allow_live_migration,
            runtime,
        }
    }

    /// Parses `text` and assigns it to the setting `name`. For a name that ends in `_file`, `text`
    /// is the path of a file that contains the value.
    ///
    /// # Errors
    /// Fails if `text` is invalid or out of range, or if `name` is unknown. The error gives the
    /// expected value or the nearest name, and the settings are unchanged.
    pub fn set(&mut self, name: &str, text: &str) -> Result<(), Problem> {
        let text = text.trim();
        let mut updated = self.clone();
        match name {
            "amqp_url" => updated.amqp_url = Some(text.into()),
            "redis_url" => updated.redis_url = Some(text.into()),
            "amqp_url_file" | "redis_url_file" | "token_file" => {
                // The path is not printed, because it may be the secret itself, set by mistake.
                let contents = std::fs::read_to_string(text).map_err(|error| {
                    Code::InvalidSetting
                        .with_message(format!("cannot read the file of {name}: {error}"))
                })?;
                updated.set(name.trim_end_matches("_file"), &contents)?;
            }
            "redis_replicas" => {
                updated.redis_replicas = Some(parse_value(name, text, "an integer from 0 to 255")?)
            }
            "namespace" => updated.namespace = text.into(),
            "data" => updated.data = Some(text.into()),
            "lease" => updated.lease = parse_duration(text)?,
            "grace" => updated.grace = parse_duration(text)?,
            "retention" => updated.retention = parse_duration(text)?,
            "max_runs" => updated.max_runs = parse_value(name, text, "a non-negative integer")?,
            "max_bytes" => {
                let size: ByteSize = parse_value(name, text, "a size such as 512MiB or 4GiB")?;
                updated.max_bytes = Some(size.as_u64());
            }
            "park_after" => updated.park_after = parse_duration(text)?,
            "max_payload" => {
                let size: ByteSize = parse_value(name, text, "a size such as 512KiB or 4MiB")?;
                updated.max_payload = size.as_u64().try_into().unwrap_or(usize::MAX);
            }
            "max_waiting" => updated.max_waiting = parse_value(name, text, "a positive integer")?,
            "slots" => updated.slots = Some(parse_value(name, text, "a positive integer")?),
            "allow_data_loss" => updated.allow_data_loss = parse_bool(name, text)?,
            "allow_embedded" => updated.allow_embedded = parse_bool(name, text)?,
            "jaeger_url" => {
                if !text.starts_with("http://") && !text.starts_with("https://") {
                    // The value is not printed, because it may contain a password.
                    return Err(Code::InvalidSetting
                        .with_message("jaeger_url must begin with http:// or https://"));
                }
                updated.jaeger_url = Some(text.into());
            }
            "token" => updated.token = Some(text.into()),
            _ => {
                let hint = format_suggestion(name, Self::NAMES.iter().copied());
                return Err(
                    Code::InvalidSetting.with_message(format!("unknown setting `{name}`{hint}"))
                );
            }
        }
        updated.validate()?;
        updated.named_settings.push(name.into());
        *self = updated;
        Ok(())
    }

    /// Overrides these settings with the `RUNTREE_*` environment variables that are set and not
    /// empty.
    ///
    /// Unrelated `RUNTREE_*` variables are ignored, because Kubernetes sets several for a service
    /// named `runtree`.
    ///
    /// # Errors
    /// Fails if a value is invalid, if a variable's name looks like a misspelling of a known one,
    /// or if a variable is set together with its `_FILE` form.
    pub fn with_env(mut self) -> Result<Self, Problem> {
        for (variable, value) in std::env::vars_os() {
            let variable = variable.to_string_lossy();
            let Some(name) = variable.strip_prefix("RUNTREE_").map(str::to_lowercase) else {
                continue;
            };
            // `RUNTREE_CONFIG` is not a setting, but the CLI reads it.
            let mut known_names = Self::NAMES.iter().copied().chain(["config"]);
            let Some(known_name) =
                known_names.find(|known_name| is_similar_name(known_name, &name))
            else {
                continue;
            };
            if known_name != name {
                return Err(Code::InvalidSetting.with_message(format!(
                    "unknown setting {variable}; the nearest is RUNTREE_{}",
                    known_name.to_uppercase()
                )));
            }
            if name == "config" || value.is_empty() {
                continue;
            }
            if std::env::var_os(format!("{variable}_FILE")).is_some_and(|path| !path.is_empty()) {
                return Err(Code::InvalidSetting
                    .with_message(format!("set {variable} or {variable}_FILE, not both")));
            }
            self.set(&name, &value.to_string_lossy())
                .map_err(|error| error.with_context(&variable))?;
        }
        Ok(self)
    }

    /// Returns the namespace settings that were set explicitly, with [`Settings::set`] or by
    /// assignment.
    pub(crate) fn get_namespace_settings(&self) -> NamespaceSettings {
        let defaults = Self::default();
        let get_explicit = |name: &str, value: u64, default: u64| {
            let is_named = self.named_settings.iter().any(|named| named == name);
            (is_named || value != default).then_some(value)
        };
        NamespaceSettings {
            retention_ms: get_explicit(
                "retention",
                to_millis(self.retention),
                to_millis(defaults.retention),
            ),
            max_runs: get_explicit("max_runs", self.max_runs, defaults.max_runs),
            max_bytes: self.max_bytes,
            max_payload: get_explicit(
                "max_payload",
                self.max_payload as u64,
                defaults.max_payload as u64,
            ),
        }
    }

    /// Checks that every setting is within its bounds.
    pub(crate) fn validate(&self) -> Result<(), Problem> {
        let fail = |message: String| Err(Code::InvalidSetting.with_message(message));
        let is_namespace_char =
            |character: char| character.is_ascii_alphanumeric() || matches!(character, '-' | '_');
        if !(1..=MAX_NAMESPACE_BYTES).contains(&self.namespace.len())
            || !self.namespace.chars().all(is_namespace_char)
        {
            return fail(format!(
                "namespace must be 1 to {MAX_NAMESPACE_BYTES} letters, digits, `-` or `_`, got {:?}",
                limits::truncate_text(self.namespace.clone())
            ));
        }
        for (name, duration, minimum) in
            [("lease", self.lease, MIN_LEASE), ("retention", self.retention, MIN_RETENTION)]
        {
            if duration < minimum {
                return fail(format!(
                    "{name} must be at least {}, got {}",
                    HumanDuration(minimum),
                    HumanDuration(duration)
                ));
            }
        }
        if !(1..=limits::MAX_PAYLOAD_BYTES).contains(&self.max_payload) {
            return fail(format!(
                "max_payload must be above 0 and at most {}MiB, got {} bytes",
                limits::MAX_PAYLOAD_BYTES >> 20,
                self.max_payload
            ));
        }
        if let Some(token) = &self.token
            && (token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()))
        {
            // The token is a secret, so it is not printed.
            return fail("token must be ASCII with no spaces, and not empty".into());
        }
        if let Some(max_bytes) = self.max_bytes
            && max_bytes < MIN_RETAINED_BYTES
        {
            return fail(format!(
                "max_bytes must be at least {}MiB, got {max_bytes} bytes",
                MIN_RETAINED_BYTES >> 20
            ));
        }
        if self.max_waiting == 0 {
            return fail("max_waiting must be at least 1, got 0".into());
        }
        if let Some(slot_count) = self.slots
            && !(1..=MAX_SLOT_COUNT).contains(&slot_count)
        {
            return fail(format!("slots must be between 1 and {MAX_SLOT_COUNT}, got {slot_count}"));
        }
        Ok(())
    }
}

impl From<&Settings> for NamespaceSettings {
    fn from(settings: &Settings) -> Self {
        settings.get_namespace_settings()
    }
}

/// Returns whether `name` is `known_name` or a likely misspelling of it: their Damerau-Levenshtein
/// distance is at most 1, plus 1 for every 8 bytes of `known_name`.
fn is_similar_name(known_name: &str, name: &str) -> bool {
    strsim::damerau_levenshtein(known_name, name) <= 1 + known_name.len() / 8
}

fn parse_value<T: FromStr>(name: &str, text: &str, expected: &str) -> Result<T, Problem> {
    text.parse().map_err(|_| {
        Code::InvalidSetting.with_message(format!("{name} must be {expected}, got {text:?}"))
    })
}

fn parse_bool(name: &str, text: &str) -> Result<bool, Problem> {
    match text.to_lowercase().as_str() {
        "1" | "yes" => Ok(true),
        "0" | "no" => Ok(false),
        lowercase_text => parse_value(name, lowercase_text, "true or false"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn set_parses_valid_text_and_explains_invalid_text() {
        let mut settings = Settings::default();
        settings.set("park_after", "0").unwrap();
        settings.set("lease", " 5M ").unwrap();
        settings.set("max_payload", "2 MiB").unwrap();
        for (name, text, expected) in [
            ("lease", "15", "a duration such as"),
            ("lease", "10ms", "lease must be at least 1s, got 10ms"),
            ("slots", "many", "slots must be a positive integer, got \"many\""),
            ("leese", "10s", "the nearest is `lease`"),
            ("max_payload", "9MiB", "at most 8MiB"),
            ("namespace", "a{b}", "letters, digits"),
            ("allow_data_loss", "maybe", "true or false"),
        ] {
            let message = settings.set(name, text).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
        let Settings { park_after, lease, max_payload, .. } = settings;
        assert_eq!((park_after.as_secs(), lease.as_secs(), max_payload), (0, 300, 2 << 20));
    }

    #[test]
    fn errors_do_not_contain_secrets() {
        for (name, text) in [
            ("token", "secret value"),
            ("token_file", "/missing/secret"),
            ("jaeger_url", "user:secret@jaeger"),
        ] {
            let message = Settings::default().set(name, text).unwrap_err().to_string();
            assert!(message.contains(name) && !message.contains("secret"), "{message}");
        }
    }
}
