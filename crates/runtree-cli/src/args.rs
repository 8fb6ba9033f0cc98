//! The flags that several subcommands share.

use std::{path::PathBuf, time::Duration};

use clap::{Args, ValueEnum};
use runtree::{Problem, Settings, parse_duration};
use runtree_subprocess::protocol::{Priority, SubmitRequest};

use crate::{input, logging::LogFormat};

#[derive(Args)]
#[command(next_help_heading = "Settings (these override RUNTREE_* variables and runtree.toml)")]
pub(crate) struct GlobalArgs {
    /// Print one JSON document, or JSON Lines for a list
    #[arg(long, global = true, help_heading = "Output")]
    pub json: bool,
    /// The format of this process's log, which goes to stderr
    #[arg(
        long,
        global = true,
        env = "RUNTREE_LOG_FORMAT",
        ignore_case = true,
        default_value = "text",
        help_heading = "Output"
    )]
    pub log_format: LogFormat,
    /// The configuration file [default: runtree.toml]
    #[arg(long, global = true, env = "RUNTREE_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The URL of RabbitMQ
    #[arg(long, global = true, value_name = "URL")]
    amqp_url: Option<String>,
    /// The URL of Redis
    #[arg(long, global = true, value_name = "URL")]
    redis_url: Option<String>,
    /// The prefix of every key, queue and exchange [default: runtree]
    #[arg(long, global = true, value_name = "NAME")]
    namespace: Option<String>,
    /// The directory of the embedded store [default: .runtree]
    #[arg(long, global = true, value_name = "DIRECTORY")]
    data: Option<String>,
    /// How long a worker may send no heartbeat before its runs are reclaimed [default: 15s]
    #[arg(long, global = true, value_name = "DURATION")]
    lease: Option<String>,
    /// The timeout of a worker's graceful shutdown [default: 25s]
    #[arg(long, global = true, value_name = "DURATION")]
    grace: Option<String>,
    /// How long a run tree is retained after it has ended [default: 7d]
    #[arg(long, global = true, value_name = "DURATION")]
    retention: Option<String>,
    /// How long a queued child waits before it is copied to a deferred exchange in RabbitMQ
    /// [default: 500ms]
    #[arg(long, global = true, value_name = "DURATION")]
    park_after: Option<String>,
}

impl GlobalArgs {
    /// The name and value of each setting that was given as a flag.
    fn list_overrides(&self) -> impl Iterator<Item = (&str, &str)> {
        let flags = [
            ("amqp_url", &self.amqp_url),
            ("redis_url", &self.redis_url),
            ("namespace", &self.namespace),
            ("data", &self.data),
            ("lease", &self.lease),
            ("grace", &self.grace),
            ("retention", &self.retention),
            ("park_after", &self.park_after),
        ];
        flags.into_iter().filter_map(|(name, value)| Some((name, value.as_deref()?)))
    }

    /// Whether a flag or a non-empty environment variable overrides the setting `setting_name`.
    pub fn is_overridden(&self, setting_name: &str) -> bool {
        let is_set = |name: &str| std::env::var_os(name).is_some_and(|value| !value.is_empty());
        let variable_name = format!("RUNTREE_{}", setting_name.to_uppercase());
        self.list_overrides().any(|(name, _)| name == setting_name)
            || is_set(&variable_name)
            || is_set(&format!("{variable_name}_FILE"))
    }

    /// Writes the settings that were given as flags to `settings`.
    pub fn apply_overrides(&self, settings: &mut Settings) -> Result<(), Problem> {
        for (name, value) in self.list_overrides() {
            let flag = format!("--{}", name.replace('_', "-"));
            settings.set(name, value).map_err(|error| error.with_context(flag))?;
        }
        Ok(())
    }
}

/// The activity, input and options of a new run.
#[derive(Args)]
pub(crate) struct SubmitArgs {
    /// The activity's name or UUID
    pub activity: String,
    /// The input: JSON, @FILE, or - for standard input [default: null]
    #[arg(long, value_name = "JSON", allow_negative_numbers = true)]
    pub input: Option<String>,
    #[command(flatten)]
    run_options: RunOptionArgs,
}

impl SubmitArgs {
    /// Builds the request. It reads the input, which may be in a file or on standard input.
    pub fn into_request(self) -> Result<SubmitRequest, Problem> {
        let input = input::read_optional_json("--input", self.input.as_deref())?;
        Ok(SubmitRequest { input, ..self.run_options.into_request(self.activity) })
    }
}

/// The options of a new run.
#[derive(Args)]
pub(crate) struct RunOptionArgs {
    /// The idempotency key: requests with the same activity and key create only one run
    #[arg(long)]
    key: Option<String>,
    /// Delay the start of the run by this duration, such as 30s or 2h
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    delay: Option<Duration>,
    /// A run with high priority is dispatched before other root runs
    #[arg(long, ignore_case = true, default_value = "normal")]
    priority: PriorityArg,
    /// The timeout of each attempt; it overrides the activity's timeout
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// Inside an activity, create the root of a new run tree instead of a child
    #[arg(long)]
    detached: bool,
    /// Resolve the activity's name from this scope, which the run's children inherit
    #[arg(long)]
    scope: Option<String>,
    /// Let the child read and write its parent's parameters
    #[arg(long)]
    share_params: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum PriorityArg {
    Normal,
    High,
}

impl RunOptionArgs {
    /// Builds a request for `activity` that has no input.
    pub fn into_request(self, activity: String) -> SubmitRequest {
        SubmitRequest {
            activity,
            input: None,
            inputs: None,
            key: self.key,
            delay: self.delay.map(Into::into),
            priority: match self.priority {
                PriorityArg::Normal => Priority::Normal,
                PriorityArg::High => Priority::High,
            },
            timeout: self.timeout.map(Into::into),
            detached: self.detached,
            scope: self.scope,
            share_params: self.share_params,
        }
    }
}
