//! The error that an activity returns.

use std::fmt;

use runtree_core::FailureKind;
use runtree_engine::worker::{AttemptError, is_permanent_failure};

/// The result of an activity.
pub type Result<T = (), E = Error> = std::result::Result<T, E>;

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The error that fails an attempt. Any error or string converts into it with `?` or `.into()`.
pub struct Error {
    cause: BoxError,
    kind: FailureKind,
    is_permanent: bool,
}

impl Error {
    /// Marks the error as non-retryable: the run fails even if it has attempts left.
    #[must_use]
    pub fn permanent(self) -> Self {
        Self { is_permanent: true, ..self }
    }

    /// Sets the kind that is recorded in the run's failure. Default: [`FailureKind::Error`].
    #[must_use]
    pub fn with_kind(self, kind: FailureKind) -> Self {
        Self { kind, ..self }
    }

    /// Returns whether the error fails the run even if it has attempts left.
    pub fn is_permanent(&self) -> bool {
        self.is_permanent
    }

    /// Returns the kind that is recorded in the run's failure.
    pub fn kind(&self) -> FailureKind {
        self.kind
    }

    /// Returns the underlying error if it has type `E`. The errors of runtree's own operations have
    /// type [`Problem`](crate::Problem).
    pub fn downcast_ref<E: std::error::Error + 'static>(&self) -> Option<&E> {
        self.cause.downcast_ref()
    }

    pub(crate) fn from_attempt_error(
        AttemptError { kind, message, is_permanent }: AttemptError,
    ) -> Self {
        Self { cause: message.into(), kind, is_permanent }
    }

    pub(crate) fn to_attempt_error(&self) -> AttemptError {
        AttemptError { kind: self.kind, message: self.to_string(), is_permanent: self.is_permanent }
    }
}

impl<E: Into<BoxError>> From<E> for Error {
    fn from(cause: E) -> Self {
        let cause = cause.into();
        let is_permanent = cause.downcast_ref().is_some_and(is_permanent_failure);
        Self { cause, kind: FailureKind::Error, is_permanent }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.cause)?;
        for source in std::iter::successors(self.cause.source(), |error| error.source()) {
            write!(f, ": {source}")?;
        }
        Ok(())
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// An extension trait that adds `.permanent()` to any result.
pub trait Permanent<T> {
    /// Marks the error, if any, as non-retryable. See [`Error::permanent`].
    fn permanent(self) -> Result<T>;
}

impl<T, E: Into<Error>> Permanent<T> for Result<T, E> {
    fn permanent(self) -> Result<T> {
        self.map_err(|error| error.into().permanent())
    }
}
