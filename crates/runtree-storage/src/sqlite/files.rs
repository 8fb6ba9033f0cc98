//! Creates the embedded store's directory and files, private to their owner and on a local disk.

use std::{
    ffi::OsStr,
    fs::{self, DirBuilder, File, Permissions},
    io,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt},
    path::Path,
};

use parking_lot::Mutex;
use runtree_core::Code;
use rustix::fs::StatFs;

use crate::Result;

const DIRECTORY_MODE: u32 = 0o700;
const FILE_MODE: u32 = 0o600;
const STICKY_BIT: u32 = 0o1000;
/// The database comes first: SQLite gives its mode to each of the other files that it creates.
const FILE_SUFFIXES: [&str; 4] = ["", "-wal", "-shm", "-journal"];
const DEFAULT_DIRECTORY_NAME: &str = ".runtree";

/// Closing any descriptor of a file releases all of the process's POSIX locks on it. So no thread
/// may open a connection while another still has the descriptor that created the file.
static CREATION_LOCK: Mutex<()> = Mutex::new(());

/// Creates the database file at `path` and its directory if they are missing, and restricts their
/// modes. Fails on a network file system, before anything is created.
pub(super) fn prepare_files(path: &Path) -> Result<()> {
    let map_creation_error =
        |error| Code::Denied.with_message(format!("cannot create {}: {error}", path.display()));
    let path = &std::path::absolute(path).map_err(map_creation_error)?;
    check_file_system(path)?;
    let directory = path.parent().unwrap_or(path);
    let _guard = CREATION_LOCK.lock();
    DirBuilder::new()
        .recursive(true)
        .mode(DIRECTORY_MODE)
        .create(directory)
        .map_err(map_creation_error)?;
    if is_dedicated_directory(directory, path).unwrap_or(false) {
        set_mode(directory, DIRECTORY_MODE);
    }
    if !path.exists() {
        File::options()
            .append(true)
            .create(true)
            .mode(FILE_MODE)
            .open(path)
            .map_err(map_creation_error)?;
    }
    // SQLite resolves a symbolic link, and puts the other files beside its target.
    let database = path.canonicalize().map_err(map_creation_error)?;
    for suffix in FILE_SUFFIXES {
        let mut file = database.clone().into_os_string();
        file.push(suffix);
        if Path::new(&file).is_file() {
            set_mode(file.as_ref(), FILE_MODE);
        }
    }
    Ok(())
}

/// Whether `directory` contains nothing but the files of `database`. In the default directory, the
/// databases of other namespaces count as well. A sticky directory, such as `/tmp`, is shared.
fn is_dedicated_directory(directory: &Path, database: &Path) -> io::Result<bool> {
    let is_default = directory.ends_with(DEFAULT_DIRECTORY_NAME);
    let is_store_file = |name: &OsStr| {
        let name = name.to_string_lossy();
        FILE_SUFFIXES.iter().filter_map(|suffix| name.strip_suffix(suffix)).any(|stem| {
            database.file_name() == Some(stem.as_ref()) || (is_default && stem.ends_with(".db"))
        })
    };
    for entry in directory.read_dir()? {
        if !is_store_file(&entry?.file_name()) {
            return Ok(false);
        }
    }
    Ok(directory.metadata()?.permissions().mode() & STICKY_BIT == 0)
}

/// A failure is only logged, because the store is still usable if another user owns it, or if its
/// file system has no modes.
fn set_mode(path: &Path, mode: u32) {
    let result = path.metadata().and_then(|metadata| {
        if metadata.permissions().mode() & 0o777 == mode {
            return Ok(());
        }
        fs::set_permissions(path, Permissions::from_mode(mode))
    });
    // Another process's last connection removes the -wal and -shm files when it closes.
    if let Err(error) = result
        && error.kind() != io::ErrorKind::NotFound
    {
        tracing::warn!("cannot set the mode of {} to {mode:04o}: {error}", path.display());
    }
}

/// Checks the file system of `path`, or of its nearest ancestor that exists.
fn check_file_system(path: &Path) -> Result<()> {
    let statistics = path.ancestors().find_map(|ancestor| rustix::fs::statfs(ancestor).ok());
    statistics.map_or(Ok(()), |statistics| require_local_file_system(path, &statistics))
}

/// WAL mode needs shared memory and reliable locks: <https://sqlite.org/useovernet.html>.
fn require_local_file_system(path: &Path, statistics: &StatFs) -> Result<()> {
    let Some(protocol) = get_network_protocol(statistics) else { return Ok(()) };
    Err(Code::InvalidSetting.with_message(format!(
        "the embedded store {} is on a network file system ({protocol}), where SQLite can corrupt \
         it; set RUNTREE_DATA to a directory on a local disk, or set RUNTREE_REDIS_URL and \
         RUNTREE_AMQP_URL",
        path.display()
    )))
}

/// The magic numbers are those of `linux/magic.h`.
#[cfg(target_os = "linux")]
fn get_network_protocol(statistics: &StatFs) -> Option<&'static str> {
    match statistics.f_type as u32 {
        0x6969 => Some("NFS"),
        0x517B | 0xFF53_4D42 | 0xFE53_4D42 => Some("SMB/CIFS"),
        _ => None,
    }
}

#[cfg(not(target_os = "linux"))]
fn get_network_protocol(statistics: &StatFs) -> Option<&'static str> {
    let name = statistics.f_fstypename.map(|byte| byte as u8);
    match name.split(|byte| *byte == 0).next()? {
        b"nfs" => Some("NFS"),
        b"smbfs" => Some("SMB/CIFS"),
        _ => None,
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    fn check_magic_number(magic_number: u32) -> Result<()> {
        let mut statistics = rustix::fs::statfs("/").unwrap();
        statistics.f_type = magic_number as _;
        require_local_file_system(Path::new("/mnt/jobs/runtree.db"), &statistics)
    }

    #[test]
    fn nfs_and_smb_are_refused_and_local_file_systems_are_accepted() {
        for (magic_number, protocol) in
            [(0x6969, "NFS"), (0x517B, "SMB"), (0xFF53_4D42, "CIFS"), (0xFE53_4D42, "SMB")]
        {
            let message = check_magic_number(magic_number).unwrap_err().to_string();
            for expected in [protocol, "/mnt/jobs/runtree.db", "RUNTREE_DATA"] {
                assert!(message.contains(expected), "{message}");
            }
        }
        let [ext4, xfs, tmpfs, overlayfs] = [0xEF53, 0x5846_5342, 0x0102_1994, 0x794C_7630];
        for magic_number in [ext4, xfs, tmpfs, overlayfs] {
            assert_eq!(check_magic_number(magic_number), Ok(()));
        }
    }
}
