//! The process's limit on open file descriptors.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Subprocesses inherit the soft limit, and some iterate over every descriptor below it.
const MAX_SOFT_LIMIT: u64 = 1 << 16;

/// Raises the soft limit on open file descriptors to the hard limit, up to 65,536. It never lowers
/// the soft limit.
pub fn raise_descriptor_limit() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let target = maximum.unwrap_or(u64::MAX).min(MAX_SOFT_LIMIT);
    let current = current.map(|current| current.max(target));
    let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
}
