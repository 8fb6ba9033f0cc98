//! One simulated history: its worker processes, its faults and its phases.

use std::{
    cell::RefCell,
    hash::Hasher,
    ops::Range,
    sync::{
        Arc, Once,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use runtree::{
    Client, Problem, Settings,
    testing::{RuntimeOptions, RuntimeSpawner, connect_with},
};
use tokio::time::{Instant, sleep};

use crate::{
    broker,
    coverage::Coverage,
    oracle,
    process::{Connection, Process},
    store, workload,
};

pub const LEASE_MS: u64 = 1_500;
/// Faults and submits occur within this time from the start.
pub const FAULT_PERIOD_MS: u64 = 4_000;
/// The virtual time by which all work must be complete, which is far beyond the last fault.
const SIMULATION_TIMEOUT: Duration = Duration::from_mins(3);
pub const COMPLETION_POLL_INTERVAL: Duration = Duration::from_millis(250);
thread_local! {
    /// The panics in this thread's simulation. The runtime and the worker would catch them.
    static PANICS: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

pub struct Simulation {
    pub store: Mutex<store::SimulatedStore>,
    pub broker: Mutex<broker::SimulatedBroker>,
    pub oracle: Mutex<oracle::Oracle>,
    processes: Mutex<Vec<(Arc<Process>, Client)>>,
    is_injecting_faults: AtomicBool,
    /// The probability that a write has a fault, in thousandths. The other fault rates derive from
    /// it.
    pub write_fault_per_mille: u32,
    /// Whether runs may wait on each other in a cycle.
    pub allows_cycles: bool,
    /// The `suspend_after` of the activities that execute plans.
    pub tree_suspend_after: Option<Duration>,
    /// A retention period that is short enough to delete runs during the workload.
    pub retention: Option<Duration>,
    /// From this time, workflows add a field to the inputs of some children.
    pub deployed_at: Instant,
}

/// Returns a duration that is uniformly distributed over `range_ms`.
pub fn generate_duration(range_ms: Range<u64>) -> Duration {
    Duration::from_millis(fastrand::u64(range_ms))
}

/// Returns true with a probability of `per_mille` in 1,000.
pub fn sample_bernoulli(per_mille: u32) -> bool {
    fastrand::u32(..1_000) < per_mille
}

impl Simulation {
    /// Creates empty servers for a scripted test, which starts its own processes.
    pub fn without_faults() -> Arc<Self> {
        Arc::new(Self {
            store: store::SimulatedStore::new().into(),
            broker: broker::SimulatedBroker::new().into(),
            oracle: Mutex::default(),
            processes: Mutex::default(),
            is_injecting_faults: false.into(),
            allows_cycles: false,
            write_fault_per_mille: 0,
            tree_suspend_after: None,
            retention: None,
            deployed_at: Instant::now(),
        })
    }

    pub fn should_inject_fault(&self, per_mille: u32) -> bool {
        self.is_injecting_faults.load(Relaxed) && sample_bernoulli(per_mille)
    }

    pub fn shift_clock(&self, delta_ms: i64) {
        self.store.lock().shift_clock(delta_ms);
        self.oracle.lock().clock.record_shift(delta_ms);
    }

    /// Repeats `operation` until it succeeds, or fails with an error that is not transient.
    pub async fn retry_until_response<T, F: Future<Output = Result<T, Problem>>>(
        &self,
        operation: impl Fn(Client) -> F,
    ) -> Result<T, Problem> {
        self.retry_until_success(async |client| match operation(client).await {
            Err(error) if error.is_transient() => Err(error),
            response => Ok(response),
        })
        .await
    }
    /// Runs `operation` in a random live process. Returns `None` if there is no such process, the
    /// process is killed, or the operation fails.
    pub async fn try_once<T, F: Future<Output = Result<T, Problem>>>(
        &self,
        operation: impl FnOnce(Client) -> F,
    ) -> Option<T> {
        let (process, client) = fastrand::choice(&*self.processes.lock()).cloned()?;
        process.killed.run_until_cancelled(operation(client)).await?.ok()
    }

    pub async fn retry_until_success<T, F: Future<Output = Result<T, Problem>>>(
        &self,
        operation: impl Fn(Client) -> F,
    ) -> T {
        loop {
            match self.try_once(&operation).await {
                Some(result) => return result,
                None => sleep(generate_duration(10..100)).await,
            }
        }
    }
}

/// Runs a worker process, and restarts it whenever it is killed or stopped.
async fn supervise_worker(simulation: Arc<Simulation>, has_coordinator: bool) {
    loop {
        let process = Process::start(&simulation);
        let connection = Connection { process: process.clone() };
        let run_process = async {
            let mut settings = Settings::default();
            settings.lease = Duration::from_millis(LEASE_MS);
            settings.grace = generate_duration(1_000..2_000);
            settings.park_after = generate_duration(0..3) * 100;
            settings.slots = Some(fastrand::usize(1..6));
            settings.max_waiting = fastrand::usize(1..10);
            settings.retention = simulation.retention.unwrap_or(settings.retention);
            let runtime = RuntimeOptions {
                spawner: Arc::new(RuntimeSpawner),
                id_seed: Some(fastrand::u128(..)),
                linger_warm_up_count: Some(0),
                ..RuntimeOptions::default()
            };
            let client = connect_with(
                Arc::new(connection.clone()),
                Arc::new(connection.clone()),
                settings,
                runtime,
            )
            .await?;
            let worker = workload::build_worker(&client, &process);
            let worker =
                if has_coordinator { worker } else { worker.no_coordinator() }.spawn().await?;
            simulation.processes.lock().push((process.clone(), client));
            process.stop_requested.cancelled().await;
            worker.stop().await;
            Ok::<_, Problem>(())
        };
        if let Some(Err(error)) = process.killed.run_until_cancelled(run_process).await {
            assert!(error.is_transient(), "a worker could not start: {error}");
        }
        process.kill();
        simulation.processes.lock().retain(|(process, _)| !process.killed.is_cancelled());
        sleep(generate_duration(0..600)).await;
    }
}

async fn inject_faults(simulation: &Simulation) {
    let mut fault_times: Vec<_> =
        (0..fastrand::usize(..14)).map(|_| generate_duration(0..FAULT_PERIOD_MS)).collect();
    fault_times.sort();
    let started_at = tokio::time::Instant::now();
    for fault_time in fault_times {
        tokio::time::sleep_until(started_at + fault_time).await;
        let Some((process, _)) = fastrand::choice(&*simulation.processes.lock()).cloned() else {
            continue;
        };
        match fastrand::u8(..13) {
            0..4 => process.kill_after_write_steps(fastrand::i32(1..12)),
            4 => process.stop_requested.cancel(),
            5 | 6 => process.stall(generate_duration(0..2 * LEASE_MS)),
            7 => simulation.store.lock().start_outage(generate_duration(0..2 * LEASE_MS)),
            8 => simulation.broker.lock().start_outage(generate_duration(0..LEASE_MS)),
            9 => simulation.broker.lock().delete_all_messages(),
            10 => {
                simulation.broker.lock().blocked_until =
                    started_at + fault_time + generate_duration(0..6 * LEASE_MS)
            }
            // A forward shift expires leases that their workers still consider valid.
            _ => simulation.shift_clock(fastrand::i64(-300..2 * LEASE_MS as i64)),
        }
    }
    tokio::time::sleep_until(started_at + Duration::from_millis(FAULT_PERIOD_MS)).await;
    simulation.is_injecting_faults.store(false, Relaxed);
}

/// The result of a seed that violates no invariant.
#[derive(Debug, PartialEq, Eq)]
pub struct Report {
    /// A digest of all commits.
    digest: u64,
    pub coverage: Coverage,
}

fn record_panics() {
    static INSTALL_HOOK: Once = Once::new();
    INSTALL_HOOK.call_once(|| {
        let default_hook = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            PANICS.with_borrow_mut(|panics| panics.push(panic.to_string()));
            default_hook(panic);
        }));
    });
}

async fn simulate_history() -> (Report, Vec<String>) {
    let simulation = Arc::new(Simulation {
        store: store::SimulatedStore::new().into(),
        broker: broker::SimulatedBroker::new().into(),
        oracle: Mutex::default(),
        processes: Mutex::default(),
        is_injecting_faults: true.into(),
        allows_cycles: sample_bernoulli(250),
        write_fault_per_mille: [0, 10, 40, 120][fastrand::usize(..4)],
        tree_suspend_after: sample_bernoulli(300).then(|| generate_duration(0..2) * 100),
        retention: sample_bernoulli(200).then(|| generate_duration(1_000..2_000)),
        deployed_at: Instant::now() + generate_duration(0..FAULT_PERIOD_MS),
    });
    for index in 0..fastrand::usize(1..4) {
        tokio::spawn(supervise_worker(simulation.clone(), index == 0 || sample_bernoulli(600)));
    }
    let run_to_completion = async {
        tokio::join!(inject_faults(&simulation), workload::run_workload(&simulation));
        while !oracle::list_unfinished_work(&simulation).is_empty() {
            sleep(COMPLETION_POLL_INTERVAL).await;
        }
    };
    let is_complete = tokio::time::timeout(SIMULATION_TIMEOUT, run_to_completion).await.is_ok();
    oracle::check_final_state(&simulation, is_complete);
    // The leak check takes about as long as the workload, so only some seeds have it.
    if is_complete && (simulation.retention.is_some() || sample_bernoulli(200)) {
        oracle::check_leaks(&simulation).await;
    }
    // The processes refer to the simulation, and that reference cycle would leak both.
    drop(std::mem::take(&mut *simulation.processes.lock()));
    let oracle = simulation.oracle.lock();
    let report = Report { digest: oracle.digest.finish(), coverage: oracle.coverage.clone() };
    (report, oracle.violations.clone())
}

/// Simulates `seed`. Fails with the panics and the invariant violations, if there are any.
pub fn run_simulation(seed: u64) -> Result<Report, Vec<String>> {
    record_panics();
    fastrand::seed(seed);
    let result = std::panic::catch_unwind(|| {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        runtime.unwrap().block_on(simulate_history())
    });
    let panics = PANICS.take();
    match result {
        Ok((report, violations)) if violations.is_empty() && panics.is_empty() => Ok(report),
        Ok((_, violations)) => Err([panics, violations].concat()),
        Err(_) => Err(panics),
    }
}
