//! Builds the URLs of the dashboard's pages. All are relative to the server's root.

use runtree::RunId;

/// Appends `parameters` to `path` as a query string, omitting those with an empty value.
pub(super) fn build_url(path: &str, parameters: &[(&str, &str)]) -> String {
    let non_empty_parameters = parameters.iter().filter(|(_, value)| !value.is_empty());
    let query =
        form_urlencoded::Serializer::new(String::new()).extend_pairs(non_empty_parameters).finish();
    if query.is_empty() { path.into() } else { format!("{path}?{query}") }
}

pub(super) fn build_run_url(id: RunId) -> String {
    format!("/runs/{id}")
}

/// Returns the URL of the list of all runs of `activity`.
pub(super) fn build_activity_runs_url(activity: &str) -> String {
    build_url("/runs", &[("activity", activity)])
}

/// Returns the URL of the list of the runs of `activity` that have `status`.
pub(super) fn build_status_runs_url(activity: &str, status: &str) -> String {
    build_url("/runs", &[("activity", activity), ("status", status)])
}

pub(super) fn build_inbox_url(inbox_name: &str) -> String {
    build_url("/inbox", &[("name", inbox_name)])
}
