//! The path and the query of a Redis URL. The redis crate ignores parameters that it does not know,
//! `db` among them, so they are validated here.

use runtree_core::{Problem, format_suggestion};
use url::Url;

use crate::{
    Result,
    address::{Address, TLS_FILE_PARAMETERS},
    error::build_url_error,
};

const SCHEMES: [&str; 4] = ["redis", "rediss", "redis+sentinel", "rediss+sentinel"];
const SENTINEL_USERNAME: &str = "sentinel_username";
const SENTINEL_PASSWORD: &str = "sentinel_password";
const PARAMETERS: [&str; 4] = ["db", "protocol", SENTINEL_USERNAME, SENTINEL_PASSWORD];

/// Parses and validates `text`. In the result, the path of each URL has the database.
pub(super) fn parse_address(text: &str) -> Result<Address> {
    let mut address = Address::parse("Redis", text, &SCHEMES)?;
    for url in &mut address.urls {
        check_parameters(url)?;
        url.set_path(&build_path(url)?);
    }
    Ok(address)
}

pub(super) fn is_sentinel_url(url: &Url) -> bool {
    url.scheme().ends_with("+sentinel")
}

/// Returns the Sentinels' own user name and password, still percent-encoded, if the URL has either.
pub(super) fn get_sentinel_credentials(url: &Url) -> Option<(&str, Option<&str>)> {
    let username = find_value(url, SENTINEL_USERNAME);
    let password = find_value(url, SENTINEL_PASSWORD);
    if username.is_none() && password.is_none() {
        return None;
    }
    Some((username.unwrap_or_default(), password))
}

/// Returns the name and value of each query parameter, without percent-decoding them.
fn list_parameters(url: &Url) -> impl Iterator<Item = (&str, Option<&str>)> {
    let pairs = url.query().unwrap_or_default().split('&').filter(|pair| !pair.is_empty());
    pairs.map(|pair| pair.split_once('=').map_or((pair, None), |(name, value)| (name, Some(value))))
}

fn find_value<'a>(url: &'a Url, name: &str) -> Option<&'a str> {
    let (_, value) = list_parameters(url).find(|(parameter_name, _)| *parameter_name == name)?;
    value
}

fn build_error(message: impl std::fmt::Display) -> Problem {
    build_url_error("Redis", message)
}

fn check_parameters(url: &Url) -> Result<()> {
    if url.fragment().is_some() {
        return Err(build_error("it must not have a `#` fragment"));
    }
    let known_names = || PARAMETERS.into_iter().chain(TLS_FILE_PARAMETERS);
    let mut is_after_password = false;
    for (name, value) in list_parameters(url) {
        if !PARAMETERS.contains(&name) {
            // What follows an unescaped `&` in a password must not be printed.
            let parameter = if is_after_password || value.is_none() {
                "it has an unknown parameter".to_owned()
            } else {
                format!(
                    "it has the unknown parameter `{name}`{}",
                    format_suggestion(name, known_names())
                )
            };
            let expected = Vec::from_iter(known_names()).join(", ");
            return Err(build_error(format_args!("{parameter}; expected one of {expected}")));
        } else if value != find_value(url, name) {
            return Err(build_error(format_args!(
                "`{name}` is given twice, with different values"
            )));
        } else if value.is_none() {
            return Err(build_error(format_args!("`{name}` has no value")));
        } else if name.starts_with("sentinel_") && !is_sentinel_url(url) {
            return Err(build_error(format_args!("`{name}` needs the scheme redis+sentinel://")));
        }
        is_after_password |= name == SENTINEL_PASSWORD;
    }
    Ok(())
}

/// Returns `/DATABASE`, or for Sentinel `/NAME/DATABASE`.
fn build_path(url: &Url) -> Result<String> {
    let mut database_segment = url.path().trim_matches('/');
    let mut prefix = String::new();
    if is_sentinel_url(url) {
        let name;
        (name, database_segment) =
            database_segment.split_once('/').unwrap_or((database_segment, ""));
        if name.is_empty() {
            return Err(build_error("its path must name the primary: redis+sentinel://HOST/NAME"));
        }
        prefix = format!("/{name}");
    }
    let parse_database = |text: &str| {
        text.parse::<u32>().map_err(|_| build_error("the database must be an integer of 0 or more"))
    };
    let path_database =
        if database_segment.is_empty() { None } else { Some(parse_database(database_segment)?) };
    let query_database = find_value(url, "db").map(parse_database).transpose()?;
    match (path_database, query_database) {
        (Some(path_database), Some(query_database)) if path_database != query_database => {
            Err(build_error(format_args!(
                "its path names database {path_database}, and `db` names database {query_database}"
            )))
        }
        _ => Ok(format!("{prefix}/{}", path_database.or(query_database).unwrap_or(0))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_url_form_takes_the_database_from_the_path_or_the_query() {
        for (url, expected_path) in [
            ("redis://a", "/0"),
            ("redis://a/5/", "/5"),
            ("redis://a?db=5", "/5"),
            ("redis://a/?protocol=resp3&db=5&", "/5"),
            ("REDISS://user:password@a:1,[::1]:2/5?db=05", "/5"),
            ("redis://a,b?db=5&db=5", "/5"),
            ("redis+sentinel://a,b/jobs", "/jobs/0"),
            ("redis+sentinel://a,b/jobs/5", "/jobs/5"),
            ("rediss+sentinel://a,b/7?sentinel_password=x&db=5", "/7/5"),
        ] {
            let urls = parse_address(url).unwrap().urls;
            assert!(urls.iter().all(|parsed| parsed.path() == expected_path), "{url}");
        }
    }

    #[test]
    fn invalid_url_error_has_the_cause_and_no_password() {
        for (url, cause) in [
            ("redis://a/0?db=5", "path names database 0, and `db` names database 5"),
            ("redis+sentinel://a/jobs/1?db=5", "path names database 1"),
            ("redis://a?db=1&db=2", "`db` is given twice"),
            ("redis://a?db", "`db` has no value"),
            ("redis://a?db=", "must be an integer"),
            ("redis://a?db=-1", "must be an integer"),
            ("redis://a/s3cret", "must be an integer"),
            ("redis://a/1/2", "must be an integer"),
            ("redis://a?DB=5", "`DB`; the nearest is `db`"),
            ("redis://a?password=s3cret", "unknown parameter `password`"),
            ("redis://a?s3cret", "an unknown parameter"),
            ("rediss://a?ssl_cert_reqs=none", "unknown parameter `ssl_cert_reqs`"),
            ("redis://a#db=5", "fragment"),
            ("redis://a?sentinel_password=s3cret", "needs the scheme redis+sentinel://"),
            ("redis+sentinel://a/jobs?sentinel_password=x&s3cret=", "an unknown parameter"),
            ("redis+sentinel://a/jobs?sentinel_password=x#s3cret", "fragment"),
            ("redis+sentinel://a?db=5", "must name the primary"),
        ] {
            let message = parse_address(url).err().unwrap().to_string();
            assert!(message.contains(cause) && !message.contains("s3cret"), "{url}: {message}");
        }
    }
}
