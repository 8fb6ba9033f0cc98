//! Reads runs, run trees and logs.

use jiff::Timestamp;
use runtree_core::{self as core, Code, Id, Problem, schema::RecordKind, types::HashMap};
use runtree_engine::view::{Run, RunId, to_timestamp};
use serde::{Deserialize, Serialize};

use super::Inspector;

/// The maximum total size of the inputs and outputs in a [`Tree`], which bounds its memory.
const MAX_TREE_BYTES: usize = 256 << 20;
/// The number of runs whose payloads are read between checks of [`MAX_TREE_BYTES`].
const READ_CHUNK_SIZE: usize = 32;

/// A run with its descendants.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Tree {
    /// The run.
    #[serde(flatten)]
    pub run: Run,
    /// Whether an earlier run created this one, and its parent in this tree, a retry, reuses it.
    pub reused: bool,
    /// The run's children in creation order. A detached child appears without its descendants.
    #[cfg_attr(feature = "openapi", schema(no_recursion))]
    pub children: Vec<Tree>,
}

impl Tree {
    /// Serializes the tree as JSON. Unlike the `Serialize` implementation it is iterative, so a
    /// deep tree cannot overflow the stack.
    pub fn to_json(&self) -> Vec<u8> {
        let mut json = Vec::new();
        // The remaining siblings at each level of a depth-first traversal.
        let mut levels = vec![std::slice::from_ref(self).iter()];
        while let Some(siblings) = levels.last_mut() {
            let Some(tree) = siblings.next() else {
                levels.pop();
                if !levels.is_empty() {
                    json.extend(b"]}");
                }
                continue;
            };
            if json.ends_with(b"}") {
                json.push(b',');
            }
            serde_json::to_writer(&mut json, &tree.run).expect("serializing a run cannot fail");
            // Removes the run's closing brace, to append `children` to the same object.
            json.pop();
            json.extend(format!(r#","reused":{},"children":["#, tree.reused).bytes());
            levels.push(tree.children.iter());
        }
        json
    }
}

/// A line of a run's log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct LogLine {
    /// When the line was recorded.
    #[serde(rename = "at")]
    pub recorded_at: Timestamp,
    /// The number of the attempt that wrote the line.
    pub attempt: u32,
    /// The text of the line.
    pub text: String,
}

impl Inspector {
    pub(crate) async fn get_run(&self, id: Id) -> Result<Run, Problem> {
        let run = self.engine.reader.read_run(id).await?;
        Ok(self.engine.reader.read_run_views(&[run], false).await?.remove(0))
    }

    /// Returns the retained runs among `ids`, in no particular order. An input or output over 512
    /// bytes is replaced with `null`.
    pub async fn get_run_summaries(
        &self,
        ids: impl IntoIterator<Item = RunId>,
    ) -> Result<Vec<Run>, Problem> {
        let reader = &self.engine.reader;
        let mut ids: Vec<_> = ids.into_iter().map(|id| id.to_raw()).collect();
        ids.sort_unstable_by_key(|id| id.shard());
        let runs = reader.read_existing_runs(&ids).await?;
        reader.read_run_views(&runs, true).await
    }

    /// Waits for the run `id` to end, and returns it. Fails immediately if `id` is unknown.
    pub(crate) async fn wait_for_run(&self, id: Id) -> Result<Run, Problem> {
        let mut watch = self.engine.watch_runs(vec![id]);
        watch.refresh_runs().await?;
        watch.wait_for_all().await?;
        let runs = watch.get_ended_runs_in_order();
        Ok(self.engine.reader.read_run_views(&runs, false).await?.remove(0))
    }

    /// Like [`Client::tree`](crate::Client::tree), but replaces an input or output over 512 bytes
    /// with `null`, and has no size limit.
    pub async fn get_tree_summary<O>(&self, id: RunId<O>) -> Result<Tree, Problem> {
        self.build_tree(id.cast(), true).await
    }

    pub(crate) async fn build_tree(
        &self,
        id: RunId,
        omit_large_payloads: bool,
    ) -> Result<Tree, Problem> {
        let reader = &self.engine.reader;
        let root = reader.read_run(id.to_raw()).await?;
        let nodes = reader.read_run_tree(root).await?;
        let runs = Vec::from_iter(nodes.iter().map(|node| node.run.clone()));
        let mut views = Vec::with_capacity(runs.len());
        let mut payload_bytes = 0;
        for chunk in runs.chunks(READ_CHUNK_SIZE) {
            for view in reader.read_run_views(chunk, omit_large_payloads).await? {
                payload_bytes += view.input.as_str().len() + view.output.as_str().len();
                views.push(view);
            }
            if payload_bytes > MAX_TREE_BYTES && !omit_large_payloads {
                return Err(Code::OverLimit.with_message(format!(
                    "the inputs and outputs of the run tree are over the limit of {} MiB; request \
                     the `brief` form, which omits large payloads",
                    MAX_TREE_BYTES >> 20
                )));
            }
        }
        let mut children_by_parent: HashMap<usize, Vec<Tree>> = HashMap::default();
        // Parents precede their children, so in reverse order each subtree is complete when needed.
        for (index, (node, run)) in nodes.iter().zip(views).enumerate().rev() {
            let mut children = children_by_parent.remove(&index).unwrap_or_default();
            children.reverse();
            let tree = Tree { run, reused: node.is_reused, children };
            if index == 0 {
                return Ok(tree);
            }
            children_by_parent.entry(node.parent_index).or_default().push(tree);
        }
        Err(id.to_raw().to_not_found_error())
    }

    /// Returns the log lines of all attempts of the run `id`.
    pub(crate) async fn get_logs(&self, id: Id) -> Result<Vec<LogLine>, Problem> {
        let run = self.engine.reader.read_run(id).await?;
        let keys: Vec<_> =
            (0..run.log_page_count).map(|page| RecordKind::Log.to_page_key(run.id, page)).collect();
        let pages = self.engine.reader.read_records::<Vec<core::LogLine>>(&keys).await?;
        let convert_line = |line: core::LogLine| LogLine {
            recorded_at: to_timestamp(line.logged_at),
            attempt: line.attempt,
            text: line.text,
        };
        Ok(pages.into_iter().flatten().flatten().map(convert_line).collect())
    }
}
