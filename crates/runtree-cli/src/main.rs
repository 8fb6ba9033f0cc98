//! The `runtree` binary: the command line, with the activities of `runtree.toml`.

#[cfg(feature = "mimalloc")]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    runtree_cli::main(async |worker| Ok(worker))
}
