//! The options of an apply, and the changes that it reports.

use serde::Serialize;

/// The change that an apply makes to one definition.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct CatalogChange {
    /// `activity`, `flow`, `inbox`, `trigger`, or `settings` for those of the namespace.
    pub kind: &'static str,
    /// The definition's name.
    pub name: String,
    /// Whether the definition is added, changed, removed or unchanged.
    pub action: ChangeAction,
    /// The settings whose values change.
    pub settings: Vec<SettingChange>,
}

/// A setting that an apply changes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SettingChange {
    /// The setting's name.
    pub setting: &'static str,
    /// The value before the apply, as text.
    pub old: String,
    /// The value after the apply, as text.
    pub new: String,
}

/// The kinds of [`CatalogChange`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ChangeAction {
    /// The catalog did not have the definition.
    Added,
    /// At least one setting differs from the stored definition.
    Changed,
    /// The definition is removed from the catalog.
    Removed,
    /// Every setting equals that of the stored definition.
    Unchanged,
}

/// The options of `Client::apply`.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Applying {
    /// Report the changes without writing them.
    pub dry_run: bool,
    /// Remove the inboxes and triggers that this apply does not define, and likewise the activities
    /// that an earlier apply defined.
    pub prune: bool,
}
