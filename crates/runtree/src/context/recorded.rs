//! Steps, sleeps and waits for signals, whose results later attempts reuse.

use std::{marker::PhantomData, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use jiff::Timestamp;
use runtree_core::{Json, Problem};
use runtree_engine::worker::{Attempt, SleepEnd, StepResult, StepStart};
use serde::{Serialize, de::DeserializeOwned};

use super::Context;
use crate::error::{Error, Result};

/// A wait for a signal with a value of type `T`. Optionally set a timeout, then await it.
#[must_use = "a wait does nothing until it is awaited"]
pub struct SignalWait<T> {
    attempt: Arc<Attempt>,
    name: Arc<str>,
    value_type: PhantomData<fn() -> T>,
}

impl<T: DeserializeOwned> SignalWait<T> {
    /// Waits for at most `timeout`, and returns `None` if no signal has arrived by then. A later
    /// attempt keeps the first one's deadline.
    pub async fn timeout(self, timeout: Duration) -> Result<Option<T>> {
        self.receive(Some(timeout)).await
    }

    async fn receive(self, timeout: Option<Duration>) -> Result<Option<T>> {
        let validate = |value: &Json| value.decode::<T>().map(drop);
        let value = self.attempt.wait_for_signal(self.name.clone(), timeout, validate).await?;
        let value = value.map(|value| value.decode()).transpose();
        Ok(value.map_err(|error| error.with_context(format_args!("the signal `{}`", self.name)))?)
    }
}

impl<T: DeserializeOwned + 'static> IntoFuture for SignalWait<T> {
    type Output = Result<T>;
    type IntoFuture = BoxFuture<'static, Result<T>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async {
            Ok(self.receive(None).await?.expect("a wait without a timeout has a value"))
        })
    }
}

fn encode_step_result<T: Serialize>(name: &str, result: Result<T>) -> StepResult {
    let value = result.map_err(|error| error.to_attempt_error())?;
    Ok(Json::encode(&value).map_err(|error| add_step_context(name, error))?)
}

fn decode_step_result<T: DeserializeOwned>(name: &str, result: StepResult) -> Result<T> {
    let value = result.map_err(Error::from_attempt_error)?;
    Ok(value.decode().map_err(|error| add_step_context(name, error))?)
}

fn add_step_context(name: &str, error: Problem) -> Problem {
    error.with_context(format_args!("the result of the step `{name}`"))
}

impl Context {
    /// Executes `function` once, and returns when its result or its error is durable. A later
    /// attempt gets that result without executing it. A crash before then executes it again.
    ///
    /// Steps of one `name` are told apart by their order, so name a loop's steps after their items.
    /// Inside `function`, only logs, progress and reads are allowed.
    ///
    /// # Errors
    /// Returns the error of `function`, as its message. If the attempt then fails, the next one
    /// executes the step again, unless a later operation has succeeded. Also fails if a step of that
    /// name is executing, or at the limit of 10,000 steps, sleeps and consumed signals.
    pub async fn step<T, F>(&self, name: &str, function: impl FnOnce() -> F) -> Result<T>
    where
        T: Serialize + DeserializeOwned,
        F: Future<Output = Result<T>>,
    {
        let result = match self.attempt.clone().begin_step(name.into()).await? {
            StepStart::Recorded(result) => result,
            StepStart::Execute(step) => {
                let result =
                    encode_step_result(name, step.run_function(async { function().await }).await);
                step.finish(result).await?
            }
        };
        decode_step_result(name, result)
    }

    /// Like [`Context::step`], for a blocking activity.
    ///
    /// # Panics
    /// Panics in an async activity.
    pub fn step_blocking<T>(&self, name: &str, function: impl FnOnce() -> Result<T>) -> Result<T>
    where
        T: Serialize + DeserializeOwned,
    {
        let result = match self.block_on(self.attempt.clone().begin_step(name.into()))? {
            StepStart::Recorded(result) => result,
            StepStart::Execute(step) => {
                let result = encode_step_result(name, step.call_function(function));
                self.block_on(step.finish(result))?
            }
        };
        decode_step_result(name, result)
    }

    /// Waits for `duration`, without a slot. The first attempt records the deadline, so a later one
    /// waits only for the remainder.
    pub async fn sleep(&self, duration: Duration) -> Result {
        Ok(self.attempt.clone().sleep(SleepEnd::After(duration)).await?)
    }

    /// Like [`Context::sleep`], until `deadline`. Compute a deadline from the current time in a
    /// step, so that every attempt has the same one.
    pub async fn sleep_until(&self, deadline: Timestamp) -> Result {
        let deadline_ms = deadline.as_nanosecond().max(0).unsigned_abs().div_ceil(1_000_000) as u64;
        Ok(self.attempt.clone().sleep(SleepEnd::At(deadline_ms)).await?)
    }

    /// Consumes the oldest unconsumed signal `name`, and waits without a slot until there is one.
    /// A later attempt gets the same value.
    ///
    /// # Errors
    /// Fails if the value cannot be deserialized as `T`. That signal stays unconsumed, and later
    /// waits skip it unless they can deserialize it.
    pub fn wait_for_signal<T: DeserializeOwned>(&self, name: &str) -> SignalWait<T> {
        SignalWait { attempt: self.attempt.clone(), name: name.into(), value_type: PhantomData }
    }
}
