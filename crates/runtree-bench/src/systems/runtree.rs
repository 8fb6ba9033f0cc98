//! runtree, with its default settings unless a scaling case overrides them.

use std::{
    cell::{Cell, RefCell},
    ops::Range,
    time::{Duration, Instant, SystemTime},
};

use futures_util::TryStreamExt;
use runtree::{Client, Filter, Result, Run, RunId, Settings, WorkerState};
use tokio::process::{Child, Command};

use crate::{
    activities::{ADD, FAMILY, FOLLOW, MEASURE_CALLS},
    harness,
    workload::{Input, System, Workload},
};

/// The delay before all runs are listed, so that the listing does not slow down any that remain.
const LISTING_DELAY: Duration = Duration::from_millis(250);

/// A client and its processes, in a namespace of their own. Dropping it kills the processes.
pub struct Runtree {
    pub client: Client,
    /// The workers and coordinators, in the order in which they were started.
    pub processes: Vec<Child>,
    /// The working directory of the processes, and the data directory in embedded mode.
    pub directory: tempfile::TempDir,
    /// The settings, as environment variables for the processes.
    environment: Vec<(String, String)>,
    pub last_root_id: Cell<Option<RunId<i64>>>,
    /// The runs that `wait_for_results` listed, for `read_outputs`.
    listed_runs: RefCell<Vec<Run>>,
}

impl Runtree {
    /// Connects a client and starts no worker. `overrides` are settings for the client and its
    /// processes. The entry `("data", "")` selects embedded mode.
    pub async fn connect(overrides: &[(&str, &str)]) -> Result<Self> {
        let directory = tempfile::tempdir()?;
        // A new namespace has no messages left from the previous pass.
        let namespace = format!("bench{}", SystemTime::UNIX_EPOCH.elapsed()?.as_millis());
        let mut values =
            vec![("namespace", namespace), ("data", directory.path().display().to_string())];
        let is_embedded = overrides.contains(&("data", ""));
        if !is_embedded {
            values.push(("redis_url", harness::get_redis_url()?));
            values.push(("amqp_url", harness::read_env_variable("TEST_AMQP_URL")?));
        }
        for &(name, value) in overrides {
            if name != "data" {
                values.push((name, value.to_string()));
            }
        }

        let mut settings = Settings::default();
        let mut environment = Vec::new();
        for (name, value) in values {
            settings.set(name, &value)?;
            environment.push((format!("RUNTREE_{}", name.to_uppercase()), value));
        }
        Ok(Self {
            client: Client::connect(settings).await?,
            processes: Vec::new(),
            directory,
            environment,
            last_root_id: Cell::default(),
            listed_runs: RefCell::default(),
        })
    }

    /// As `connect`, and starts one worker.
    pub async fn start(overrides: &[(&str, &str)]) -> Result<Self> {
        let mut system = Self::connect(overrides).await?;
        system.start_worker(&[]).await?;
        Ok(system)
    }

    /// Builds a command that runs the `runtree` command line with these settings.
    pub fn build_command(&self) -> Result<Command> {
        let mut command = harness::build_command("runtree")?;
        command.envs(self.environment.iter().cloned()).current_dir(&self.directory);
        Ok(command)
    }

    /// Starts a worker with the extra environment `variables`, and waits until it is ready. No
    /// coordinator may be running, because every process is counted as a worker.
    pub async fn start_worker(&mut self, variables: &[(&str, &str)]) -> Result {
        let process =
            self.build_command()?.arg("worker").envs(variables.iter().copied()).spawn()?;
        self.processes.push(process);
        harness::wait_until(async || {
            let workers = self.client.workers().await?;
            let ready_count =
                workers.iter().filter(|worker| worker.state == WorkerState::Ready).count();
            Ok(ready_count == self.processes.len())
        })
        .await
    }

    /// Stops every process with SIGTERM, as a deploy does.
    pub async fn stop_processes(&mut self) -> Result {
        for mut process in self.processes.drain(..) {
            let process_id = process.id().ok_or("the process has exited")?;
            Command::new("kill").arg(process_id.to_string()).status().await?;
            process.wait().await?;
        }
        Ok(())
    }

    /// Starts a coordinator that listens on `address`, and does not wait for it.
    pub fn spawn_coordinator(&mut self, address: &str) -> Result {
        let process = self.build_command()?.args(["coordinator", "--listen", address]).spawn()?;
        self.processes.push(process);
        Ok(())
    }

    pub async fn measure_workload(&self, workload: Workload, root_count: i64) -> Result<f64> {
        match workload {
            Workload::Call => Ok(self.client.call(MEASURE_CALLS, root_count).await?),
            _ => workload.measure_system(self, root_count).await,
        }
    }
}

impl System for Runtree {
    async fn submit_roots(&self, workload: Workload, numbers: Range<i64>) -> Result {
        let start_all = |activity| self.client.start_all(activity, numbers.clone().map(Input::new));
        let last_root_id = match workload {
            Workload::Single => Some(self.client.start(ADD, Input::new(numbers.start)).await?),
            Workload::Family => start_all(FAMILY).await?.pop(),
            Workload::Follow => start_all(FOLLOW).await?.pop(),
            _ => start_all(ADD).await?.pop(),
        };
        self.last_root_id.set(last_root_id);
        Ok(())
    }

    /// Returns the time at which the client saw the last root's run tree end, or the latest stored
    /// `ended_at` if that is later.
    async fn wait_for_results(&self, _: i64) -> Result<Instant> {
        self.client.wait_family(self.last_root_id.get().ok_or("no run was submitted")?).await?;
        let observed_at = Instant::now();
        let observed_system_time = SystemTime::now();
        tokio::time::sleep(LISTING_DELAY).await;
        harness::wait_until(async || {
            self.listed_runs.replace(self.client.list(Filter::default()).try_collect().await?);
            Ok(self.listed_runs.borrow().iter().all(|run| run.ended_at.is_some()))
        })
        .await?;

        let last_ended_at = self.listed_runs.borrow().iter().filter_map(|run| run.ended_at).max();
        let remaining_duration = last_ended_at
            .and_then(|ended_at| SystemTime::try_from(ended_at).ok())
            .and_then(|ended_at| ended_at.duration_since(observed_system_time).ok());
        Ok(observed_at + remaining_duration.unwrap_or_default())
    }

    async fn read_outputs(&self) -> Result<Vec<i64>> {
        let runs = self.listed_runs.take();
        Ok(runs.iter().map(|run| run.output.decode()).collect::<Result<_, _>>()?)
    }

    async fn submit_and_wait(&self, number: i64) -> Result<i64> {
        Ok(self.client.call(ADD, Input::new(number)).await?)
    }
}
