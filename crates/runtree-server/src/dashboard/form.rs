//! Extracts the fields of a query string or a submitted form.

use std::{fmt::Display, str::FromStr};

use axum::{
    body::Bytes,
    extract::{FromRequest, Request},
    http::Method,
};
use maud::{Html, html};
use runtree::{Code, Json, Problem};

use super::{error::PageError, urls::build_url};

/// The fields in the body of a POST request, or in the query string of any other request.
///
/// A name can occur several times. All getters trim whitespace from the values.
#[derive(Default)]
pub(super) struct FormFields {
    pairs: Vec<(String, String)>,
}

impl<S: Send + Sync> FromRequest<S> for FormFields {
    type Rejection = PageError;

    async fn from_request(request: Request, state: &S) -> Result<Self, PageError> {
        let encoded_fields = if request.method() == Method::POST {
            let body = Bytes::from_request(request, state).await;
            body.map_err(|rejection| create_invalid_form_error(&rejection.body_text()))?
        } else {
            Bytes::copy_from_slice(request.uri().query().unwrap_or_default().as_bytes())
        };
        Ok(Self { pairs: form_urlencoded::parse(&encoded_fields).into_owned().collect() })
    }
}

pub(super) fn create_invalid_form_error(cause: &str) -> Problem {
    Code::InvalidInput.with_message(format!("invalid form data: {cause}"))
}

impl FormFields {
    pub fn get_all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        let matching_pairs = self.pairs.iter().filter(move |(field_name, _)| field_name == name);
        matching_pairs.map(|(_, value)| value.trim())
    }

    /// Returns the first value of the field `name`, or `None` if it is absent or blank.
    pub fn get<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        self.get_all(name).next().filter(|value| !value.is_empty())
    }

    pub fn get_or_empty<'a>(&'a self, name: &'a str) -> &'a str {
        self.get(name).unwrap_or_default()
    }

    /// Returns whether the field `name` is present and not blank.
    pub fn has_value(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    /// Parses the field `name`, or returns `None` if it is absent or blank.
    pub fn parse<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>, Problem> {
        let Some(value) = self.get(name) else { return Ok(None) };
        value.parse().map(Some).map_err(|error| create_invalid_field_error(name, &error))
    }

    /// Parses the field `name` as JSON. An absent or blank field is `null`.
    pub fn parse_json(&self, name: &str) -> Result<Json, Problem> {
        Ok(self.parse(name)?.unwrap_or_else(Json::null))
    }

    /// Adds a value for the field `name`, and keeps its existing values.
    pub fn append(&mut self, name: &str, value: &str) {
        self.pairs.push((name.into(), value.into()));
    }

    /// Returns a copy in which `value` is the only value of the field `name`.
    pub fn with_field(&self, name: &str, value: &str) -> Self {
        let mut fields = self.without_field(name);
        fields.append(name, value);
        fields
    }

    /// Returns a copy without the field `name`.
    pub fn without_field(&self, name: &str) -> Self {
        let other_pairs = self.pairs.iter().filter(|(field_name, _)| field_name != name);
        Self { pairs: other_pairs.cloned().collect() }
    }

    /// Returns `path` with the non-empty fields as its query string.
    pub fn to_url(&self, path: &str) -> String {
        let parameters: Vec<_> =
            self.pairs.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
        build_url(path, &parameters)
    }
}

fn create_invalid_field_error(name: &str, cause: &dyn Display) -> Problem {
    Code::InvalidInput.with_message(format!("{}: {cause}", name.replace('_', " ")))
}

/// Renders a labelled text input for the field `name`, with its current value.
pub(super) fn render_text_input(
    fields: &FormFields,
    name: &str,
    label: &str,
    placeholder: &str,
) -> Html {
    html! {
        label {
            (label)
            input name=(name) value=(fields.get_or_empty(name)) placeholder=(placeholder);
        }
    }
}
