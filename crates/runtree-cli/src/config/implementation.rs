//! What a worker executes for each definition in the configuration file.

use std::path::PathBuf;

use runtree::Definition;
use runtree_formats::TableOptions;
use runtree_subprocess::{Program, find_executable};

/// A program's first argument is treated as a script file if it has one of these extensions.
const SCRIPT_EXTENSIONS: &[&str] = &[".py", ".sh", ".js", ".mjs", ".ts", ".rb", ".php"];

pub(crate) struct ConfiguredActivity {
    pub definition: Definition,
    pub implementation: Implementation,
}

pub(crate) enum Implementation {
    /// A command activity.
    Program(Program),
    /// The source activity of a flow with an `items` key.
    ItemSource(ItemFile),
    /// A flow or a manual activity, for which the file provides no code.
    DefinitionOnly,
}

/// The file that a flow's `items` key refers to.
#[derive(Clone)]
pub(crate) struct ItemFile {
    pub path: PathBuf,
    pub options: TableOptions,
}

impl Implementation {
    /// Describes the program, script or item file that is missing on this host, if any.
    pub fn find_missing_dependency(&self) -> Option<String> {
        match self {
            Self::Program(program) => find_missing_program_file(program),
            Self::ItemSource(file) if !file.path.exists() => Some(file.path.display().to_string()),
            Self::ItemSource(_) | Self::DefinitionOnly => None,
        }
    }
}

fn find_missing_program_file(program: &Program) -> Option<String> {
    let Program { command, working_directory, .. } = program;
    let search_path = std::env::var_os("PATH")?;
    let name = &command[0];
    // The launcher adds `runtree` to the `PATH` of every program.
    if name != "runtree" && find_executable(name, working_directory, &search_path).is_none() {
        return Some(format!("the program `{name}`"));
    }
    let first_argument = command.get(1)?;
    let is_script = SCRIPT_EXTENSIONS.iter().any(|extension| first_argument.ends_with(extension));
    if is_script && !working_directory.join(first_argument).exists() {
        return Some(format!("the script `{first_argument}`"));
    }
    None
}
