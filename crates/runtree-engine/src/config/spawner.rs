//! Starts work that must not depend on the async runtime's worker threads.

use std::io;

use futures_util::future::BoxFuture;

/// Decides on which threads blocking activities and the heartbeat run.
pub trait Spawner: Send + Sync {
    /// Runs a function that may block for any time.
    fn spawn_blocking(&self, name: &str, function: Box<dyn FnOnce() + Send>) -> io::Result<()>;

    /// Runs a task that must make progress even while other tasks block their threads. If it cannot
    /// be run, it is dropped.
    fn spawn_isolated(&self, name: &str, task: BoxFuture<'static, ()>) -> io::Result<()>;
}

/// Starts a thread for each function or task. A bounded pool would deadlock once it was full of
/// waiting parents.
pub struct ThreadSpawner;

impl Spawner for ThreadSpawner {
    fn spawn_blocking(&self, name: &str, function: Box<dyn FnOnce() + Send>) -> io::Result<()> {
        std::thread::Builder::new().name(name.into()).spawn(function).map(drop)
    }

    fn spawn_isolated(&self, name: &str, task: BoxFuture<'static, ()>) -> io::Result<()> {
        let run_task = move || {
            if let Ok(runtime) = tokio::runtime::Builder::new_current_thread().enable_all().build()
            {
                runtime.block_on(task);
            }
        };
        self.spawn_blocking(name, Box::new(run_task))
    }
}

/// Uses the current tokio runtime, whose paused clock accounts only for its own threads.
pub struct RuntimeSpawner;

impl Spawner for RuntimeSpawner {
    fn spawn_blocking(&self, _name: &str, function: Box<dyn FnOnce() + Send>) -> io::Result<()> {
        tokio::task::spawn_blocking(function);
        Ok(())
    }

    fn spawn_isolated(&self, _name: &str, task: BoxFuture<'static, ()>) -> io::Result<()> {
        tokio::spawn(task);
        Ok(())
    }
}
