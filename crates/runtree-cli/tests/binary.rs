//! The `runtree` binary in an empty directory.

use std::process::Command;

#[test]
fn init_writes_a_project_that_runs() {
    let project_directory = tempfile::tempdir().unwrap();
    // Returns the exit code and stdout.
    let run_cli = |arguments: &[&str]| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_runtree"));
        command.env_clear().current_dir(&project_directory).args(arguments);
        let output = command.output().unwrap();
        (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
    };
    assert_eq!(run_cli(&["list"]).0, 2, "`list` must fail before the store exists");
    assert_eq!(run_cli(&["init"]), (0, String::new()));
    assert_eq!(run_cli(&["list"]), (0, String::new()));
    assert_eq!(run_cli(&["run", "hello", "--input", r#""Ada""#]), (0, "\"Hello, Ada!\"\n".into()));
    assert_eq!(run_cli(&["init"]).0, 2, "`init` must not overwrite existing files");
    assert!(run_cli(&["completions", "bash"]).1.contains("--park-after"));
}
