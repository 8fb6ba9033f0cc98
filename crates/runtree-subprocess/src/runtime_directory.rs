//! The temporary directory that holds a worker's sockets.

use std::{
    env,
    ffi::OsString,
    fs::Permissions,
    io,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    sync::Arc,
};

use crate::watchdog::{BINARY_LINK_NAME, Watchdog};

/// The search path of subprocesses if the worker has no `PATH`.
const DEFAULT_SEARCH_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// A directory, accessible only to the current user, with one socket for each subprocess and a
/// symbolic link named `runtree` to the worker's binary.
pub(crate) struct RuntimeDirectory {
    pub path: PathBuf,
    /// The `PATH` of subprocesses: this directory, followed by the worker's `PATH`.
    pub search_path: OsString,
    /// Removes the directory, however the worker exits.
    pub watchdog: Arc<Watchdog>,
}

impl RuntimeDirectory {
    pub fn create(binary_path: &Path) -> io::Result<Self> {
        let directory = tempfile::Builder::new()
            .prefix("runtree-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir()?;
        symlink(binary_path, directory.path().join(BINARY_LINK_NAME))?;

        let inherited_path = env::var_os("PATH").unwrap_or_else(|| DEFAULT_SEARCH_PATH.into());
        let mut search_directories = vec![directory.path().to_owned()];
        search_directories.extend(env::split_paths(&inherited_path));
        let search_path = env::join_paths(search_directories).map_err(io::Error::other)?;

        let watchdog = Arc::new(Watchdog::spawn(binary_path, directory.path())?);
        Ok(Self { path: directory.keep(), search_path, watchdog })
    }

    /// False if the watchdog has died, or a cleaner of temporary files has removed the link.
    pub fn is_usable(&self) -> bool {
        self.path.join(BINARY_LINK_NAME).is_symlink() && self.watchdog.is_alive()
    }
}
