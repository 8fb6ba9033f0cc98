//! Fault injection tests. They run the mixed workload on real processes and servers, and check the
//! stored runs against the event log that the activities write.
//!
//! The modules named `long` run under `tests/run --long`.

mod audit;
mod chaos;
mod clusters;
mod load_generator;

use runtree_tests::TestEnvironment;
use tokio::sync::{Mutex, MutexGuard};

const FIXTURE_BINARY: &str = env!("CARGO_BIN_EXE_fixture");

/// Serializes the tests, because each saturates a small machine.
async fn lock_machine() -> MutexGuard<'static, ()> {
    static MACHINE_LOCK: Mutex<()> = Mutex::const_new(());
    MACHINE_LOCK.lock().await
}

/// Creates an environment whose workers execute the mixed workload. `server_urls` is the Redis URL
/// and the AMQP URL, or `None` for the embedded backend. `lease` is 3s unless `overrides` sets it.
async fn create_environment(
    server_urls: Option<[&str; 2]>,
    overrides: &[(&str, &str)],
) -> TestEnvironment {
    let server_urls = server_urls.map(|urls| urls.map(Into::into));
    let settings = [&[("lease", "3s")], overrides].concat();
    let mut env = TestEnvironment::with_settings(server_urls, &settings, FIXTURE_BINARY).await;
    env.set_variable("TEST_MIXED", "1");
    env.set_variable("RUST_LOG", "warn");
    env
}
