//! Registers the activities of `runtree.toml` on a worker.

use std::{num::NonZeroUsize, sync::Arc};

use runtree::{Client, Context, Json, Permanent, Worker};
use runtree_subprocess::{Launcher, PersistentProcess, run_program};

use crate::{
    config::{Config, ConfiguredActivity, Implementation, ItemFile},
    item_file,
};

/// The default slot count of a worker with command activities is lower than the library's, because
/// a process uses far more memory than a task.
const PROGRAM_SLOTS_PER_CORE: usize = 4;
const MIN_PROGRAM_SLOTS: usize = 8;

/// Creates a worker with the activities and flows of `config`.
pub(crate) fn create_configured_worker(client: &Client, config: Config) -> Worker {
    let mut worker = Worker::new(client);
    let launcher = Arc::new(Launcher::new());
    if let Some(modified_at) = config.modified_at {
        worker = worker.written_at(modified_at);
    }
    let has_programs = config
        .activities
        .iter()
        .any(|activity| matches!(activity.implementation, Implementation::Program(_)));
    for activity in config.activities {
        worker = register_activity(worker, activity, &launcher);
    }
    if has_programs && client.settings().slots.is_none() {
        let core_count = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        worker = worker.slots((PROGRAM_SLOTS_PER_CORE * core_count).max(MIN_PROGRAM_SLOTS));
    }
    worker
}

fn register_activity(
    worker: Worker,
    ConfiguredActivity { definition, implementation }: ConfiguredActivity,
    launcher: &Arc<Launcher>,
) -> Worker {
    match implementation {
        Implementation::Program(program) => {
            let launcher = launcher.clone();
            let program = Arc::new(program);
            if definition.keep_active.is_some() {
                worker.register_instance(definition, move |context| {
                    PersistentProcess::spawn(context, launcher.clone(), program.clone())
                })
            } else {
                worker.register_with(definition, (launcher, program), run_program)
            }
        }
        Implementation::ItemSource(file) => worker.register_with(definition, file, supply_items),
        Implementation::DefinitionOnly => worker.declare(definition),
    }
}

/// The source activity of a flow with an `items` key. It supplies the items in `file`.
async fn supply_items(context: Context, _input: Json, file: ItemFile) -> runtree::Result<Json> {
    let log_context = context.clone();
    let report_notice = move |notice| log_context.log(notice);
    let items = item_file::open_items(&file.path.to_string_lossy(), &file.options, report_notice);
    context.store_flow_items(items.permanent()?).await
}
