//! `runtree tree`.

use runtree::RunId;

use crate::{
    app::App,
    output::{self, CommandResult},
    render::{TreeStyle, format_tree},
};

pub(super) async fn print_tree(app: &mut App, root_id: RunId) -> CommandResult {
    let client = app.get_client().await?;
    if app.is_json_output() {
        let json = client.tree(root_id).await?.to_json();
        return output::print_lines([String::from_utf8_lossy(&json)]);
    }
    let tree = client.inspect().get_tree_summary(root_id).await?;
    output::print_lines(format_tree(&tree, TreeStyle::Full))
}
