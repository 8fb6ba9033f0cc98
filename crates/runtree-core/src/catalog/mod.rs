//! The catalog's rules: name resolution, validation, and which of two definitions takes precedence.

mod change;
mod definition_kinds;
mod definitions;
mod record;
mod resolve;
mod revision;
mod settings;

pub use self::{
    change::{Applying, CatalogChange, ChangeAction, SettingChange},
    definition_kinds::CatalogDefinition,
    definitions::{Definitions, build_unknown_inbox_error, list_inbox_consumers},
    record::{CatalogRecord, WriteSource, find_latest_record},
    resolve::{
        build_search_path, find_activity, find_external_activity, is_visible_in_scope,
        normalize_definition, resolve_activity,
    },
    revision::{Revision, StoredCatalog, compute_skipped_until},
};
