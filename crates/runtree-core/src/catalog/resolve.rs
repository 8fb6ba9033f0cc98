//! Resolves a name or UUID to an activity's definition.

use crate::{
    limits,
    types::{Code, Definition, Problem, format_suggestion},
};

/// Returns the full names that `name` may refer to in `scope`, from the innermost scope to the
/// root. A name that contains `/` is already a full name.
pub fn build_search_path(scope: &str, name: &str) -> Vec<String> {
    let mut candidate_names = Vec::new();
    let scope = scope.trim_matches('/');
    if !scope.is_empty() && !name.contains('/') {
        let mut next_scope = Some(scope);
        while let Some(current_scope) = next_scope {
            candidate_names.push(format!("{current_scope}/{name}"));
            next_scope = current_scope.rsplit_once('/').map(|(parent_scope, _)| parent_scope);
        }
    }
    candidate_names.push(name.trim_start_matches('/').into());
    candidate_names
}

/// Whether the last segment of `full_name` resolves to it in `scope`, among the names for which
/// `exists` is true.
pub fn is_visible_in_scope(full_name: &str, scope: &str, exists: impl Fn(&str) -> bool) -> bool {
    let unqualified_name = full_name.rsplit('/').next().unwrap_or_default();
    build_search_path(scope, unqualified_name)
        .into_iter()
        .find(|name| exists(name))
        .is_some_and(|name| name == full_name)
}

/// Removes the leading `/` from the name of `activity`. A constant may be named `/tax` so that no
/// scope shadows it, and the catalog stores it as `tax`.
pub fn normalize_definition(activity: impl Into<Definition>) -> Definition {
    let mut definition = activity.into();
    definition.name = definition.name.trim_start_matches('/').into();
    definition
}

/// Resolves the name or UUID `address` in `scope`. An error suggests the nearest spelling.
pub fn resolve_activity<'a>(
    definitions: impl Iterator<Item = &'a Definition> + Clone,
    scope: &str,
    address: &str,
) -> Result<&'a Definition, Problem> {
    let candidate_names = build_search_path(scope, address);
    for name in &candidate_names {
        if let Some(definition) = find_activity(definitions.clone(), name) {
            return Ok(definition);
        }
    }
    let mut hint = format_suggestion(address, definitions.map(|definition| &*definition.name));
    if hint.is_empty() {
        hint = "; no worker has registered any activity in this namespace yet".into();
    }
    let scope_clause =
        if candidate_names.len() > 1 { format!(" in the scope `{scope}`") } else { String::new() };
    Err(Code::UnknownActivity
        .with_message(format!("unknown activity `{address}`{scope_clause}{hint}")))
}

/// Finds the first of `definitions` whose full name is `address`, or else whose UUID is.
pub fn find_activity<'a>(
    mut definitions: impl Iterator<Item = &'a Definition> + Clone,
    address: &str,
) -> Option<&'a Definition> {
    if let Some(definition) = definitions.clone().find(|definition| definition.name == address) {
        return Some(definition);
    }
    let uuid = address.parse().ok()?;
    definitions.find(|definition| definition.id == Some(uuid))
}

/// Finds the activity at `address` among `definitions`, which are newest first, and checks that it
/// is `external`. The newest definition of its UUID decides that, since workers also serve an
/// activity's former names. With `should_suggest`, an error suggests an `external` activity.
pub fn find_external_activity<'a>(
    definitions: impl Iterator<Item = &'a Definition> + Clone,
    address: &str,
    should_suggest: bool,
) -> Result<Definition, Problem> {
    limits::validate_name(address)?;
    let Some(definition) = find_activity(definitions.clone(), address.trim_start_matches('/'))
    else {
        let candidate_names = definitions
            .filter(|candidate| should_suggest && candidate.external)
            .map(|candidate| &*candidate.name);
        let hint = format_suggestion(address, candidate_names);
        return Err(
            Code::UnknownActivity.with_message(format!("unknown activity `{address}`{hint}"))
        );
    };
    let newest =
        definitions.clone().find(|other| definition.id.is_some() && other.id == definition.id);
    if !newest.unwrap_or(definition).external {
        return Err(Code::NotExternal.with_message(format!(
            "`{address}` is not marked `external`, so no trigger or other service may start it"
        )));
    }
    Ok(definition.clone())
}
