//! A simulated process and its network: latency, lost requests and responses, stalls and crashes.

use std::{
    sync::{
        Arc,
        atomic::{AtomicI32, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use runtree::{Code, Problem};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout_at},
};
use tokio_util::sync::CancellationToken;

use crate::{LEASE_MS, Simulation, generate_duration, sample_bernoulli};

pub struct Process {
    pub simulation: Arc<Simulation>,
    pub id: u64,
    /// The error in the state store's time as reported to this process.
    pub clock_skew_ms: i64,
    /// The tasks of a killed process still exist, but their calls to the servers never return.
    pub killed: CancellationToken,
    pub stop_requested: CancellationToken,
    /// The process is killed when this reaches zero. Each write has two steps: request and
    /// response.
    write_steps_until_kill: AtomicI32,
    stalled_until: Mutex<Instant>,
    stall_changed: Notify,
}

/// One process's implementation of the state store and broker traits.
#[derive(Clone)]
pub struct Connection {
    pub process: Arc<Process>,
}

pub fn build_unreachable_error() -> Problem {
    Code::Unreachable.with_message("the server did not respond")
}

impl Process {
    pub fn start(simulation: &Arc<Simulation>) -> Arc<Self> {
        let clock_skew_ms = if sample_bernoulli(300) { fastrand::i64(-200..200) } else { 0 };
        simulation.oracle.lock().clock.record_skew(clock_skew_ms);
        Arc::new(Self {
            simulation: simulation.clone(),
            id: fastrand::u64(..),
            clock_skew_ms,
            killed: CancellationToken::new(),
            stop_requested: CancellationToken::new(),
            write_steps_until_kill: 0.into(),
            stalled_until: Instant::now().into(),
            stall_changed: Notify::new(),
        })
    }

    pub fn kill(&self) {
        if self.killed.is_cancelled() {
            return;
        }
        self.killed.cancel();
        // The broker may take longer than a lease to detect the closed connection.
        let simulation = self.simulation.clone();
        let process_id = self.id;
        let delay = generate_duration(0..if sample_bernoulli(500) { 1 } else { 3 * LEASE_MS });
        tokio::spawn(async move {
            sleep(delay).await;
            simulation.broker.lock().disconnect(|consumer| consumer.process_id == process_id);
        });
    }

    pub fn kill_after_write_steps(&self, step_count: i32) {
        self.write_steps_until_kill.store(step_count, Relaxed);
    }

    /// Delays all requests and responses for `duration` from now. It replaces an earlier stall.
    pub fn stall(&self, duration: Duration) {
        *self.stalled_until.lock() = Instant::now() + duration;
        self.stall_changed.notify_waiters();
    }

    /// Never returns if the process has been killed.
    pub async fn hang_if_killed(&self) {
        if self.killed.is_cancelled() {
            std::future::pending().await
        }
    }

    /// Delays one request or response, and kills the process if its last write step is reached.
    pub async fn simulate_network_hop(&self, is_write: bool) {
        if is_write && self.write_steps_until_kill.fetch_sub(1, Relaxed) == 1 {
            self.kill();
        }
        let get_stall_end = || *self.stalled_until.lock();
        while let stalled_until = get_stall_end()
            && stalled_until > Instant::now()
        {
            let _ = timeout_at(stalled_until, self.stall_changed.notified()).await;
        }
        if sample_bernoulli(if is_write { 600 } else { 100 }) {
            sleep(generate_duration(1..5)).await;
        }
        self.hang_if_killed().await;
    }

    pub async fn simulate_read<T>(
        &self,
        read: impl FnOnce(&Simulation) -> Result<T, Problem>,
    ) -> Result<T, Problem> {
        self.simulate_network_hop(false).await;
        let result =
            if self.simulation.should_inject_fault(self.simulation.write_fault_per_mille / 8) {
                Err(build_unreachable_error())
            } else {
                read(&self.simulation)
            };
        self.simulate_network_hop(false).await;
        result
    }

    pub async fn simulate_write<T>(
        &self,
        write: impl FnOnce(&Simulation) -> Result<T, Problem> + Send + 'static,
    ) -> Result<T, Problem> {
        self.simulate_network_hop(true).await;
        let fault = self
            .simulation
            .should_inject_fault(self.simulation.write_fault_per_mille)
            .then(|| fastrand::u8(..4));
        let result = match fault {
            None => write(&self.simulation),
            // The request is lost.
            Some(0) => Err(build_unreachable_error()),
            // The request arrives after its sender has received an error.
            Some(1) => {
                let simulation = self.simulation.clone();
                let delay = generate_duration(0..2 * LEASE_MS);
                tokio::spawn(async move {
                    sleep(delay).await;
                    drop(write(&simulation));
                });
                Err(build_unreachable_error())
            }
            // The write is applied, and its response is lost.
            Some(_) => write(&self.simulation).and(Err(build_unreachable_error())),
        };
        self.simulate_network_hop(true).await;
        result
    }
}
