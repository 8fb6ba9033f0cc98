//! `runtree init`.

use std::path::Path;

use runtree::Code;

use crate::{
    app::App,
    config::DEFAULT_FILE_NAME,
    output::{self, CommandResult},
};

pub(super) async fn create_project(app: &mut App) -> CommandResult {
    app.ensure_outside_activity()?;
    let config_path = app.global_args.config.as_deref().unwrap_or(Path::new(DEFAULT_FILE_NAME));
    let files = [
        (config_path.to_owned(), include_str!("../template/runtree.toml")),
        (config_path.with_file_name("hello.sh"), include_str!("../template/hello.sh")),
    ];
    if let Some((path, _)) = files.iter().find(|(path, _)| path.exists()) {
        let message = format!("{} already exists; nothing was written", path.display());
        return Err(Code::InvalidSetting.with_message(message).into());
    }
    for (path, content) in &files {
        std::fs::write(path, content).map_err(|error| {
            Code::Denied.with_message(format!("cannot write {}: {error}", path.display()))
        })?;
        output::print_notice(format_args!("wrote {}", path.display()));
    }
    // Connecting creates the embedded store.
    app.get_client().await?;
    output::print_notice(r#"try it: runtree run hello --input '"world"'"#);
    Ok(())
}
