//! Sign-in with the token, and stateless sessions in a signed cookie.
//!
//! The cookie's value is `EXPIRY.SIGNATURE`: the expiry in Unix seconds, and its MAC in hex.

use std::time::Duration;

use axum::{
    extract::{Request, State},
    http::{HeaderMap, Method, header},
    middleware::Next,
    response::Response,
};
use maud::html;
use runtree::{Code, Problem};

use super::{
    components::render_error_alert,
    form::FormFields,
    layout::{redirect_to, render_standalone_page, set_form_status},
    security::get_header_text,
    urls::build_url,
};
use crate::{
    auth,
    state::{ServerState, StateExtractor},
};

const SESSION_TTL: Duration = Duration::from_hours(12);
/// The context string of the key derivation. Changing it invalidates all sessions.
const SIGNING_KEY_CONTEXT: &str = "runtree dashboard session";

/// Browsers share cookies between all ports of a host, so the name depends on the namespace.
fn get_cookie_name(state: &ServerState) -> String {
    let namespace_hash = blake3::hash(state.client.settings().namespace.as_bytes());
    format!("runtree-{:.8}", namespace_hash.to_hex())
}

/// Returns the keyed BLAKE3 hash of `expiry_seconds`, with a key derived from `token`. Every
/// process that has the token can verify it, and it does not reveal the token.
fn sign_session(token: &str, expiry_seconds: i64) -> blake3::Hash {
    let key = blake3::derive_key(SIGNING_KEY_CONTEXT, token.as_bytes());
    blake3::keyed_hash(&key, &expiry_seconds.to_be_bytes())
}

fn is_valid_session(cookie_value: &str, token: &str, now_seconds: i64) -> bool {
    let Some((expiry, signature)) = cookie_value.split_once('.') else { return false };
    let Ok(expiry_seconds) = expiry.parse::<i64>() else { return false };
    let Ok(signature) = blake3::Hash::from_hex(signature) else { return false };
    // `blake3::Hash` compares in constant time.
    expiry_seconds > now_seconds && signature == sign_session(token, expiry_seconds)
}

fn is_authenticated(state: &ServerState, headers: &HeaderMap) -> bool {
    let Some(token) = state.get_token() else { return true };
    if auth::has_valid_bearer_token(state, headers) {
        return true;
    }
    let cookie_name = get_cookie_name(state);
    let now_seconds = state.client.now().as_second();
    for cookie_header in headers.get_all(header::COOKIE) {
        // The header can include another application's cookie, which need not be ASCII.
        let cookies = String::from_utf8_lossy(cookie_header.as_bytes());
        for cookie in cookies.split(';') {
            if let Some((name, value)) = cookie.trim().split_once('=')
                && name == cookie_name
                && is_valid_session(value, token, now_seconds)
            {
                return true;
            }
        }
    }
    false
}

/// Middleware that redirects an unauthenticated request to the sign-in page.
pub(super) async fn require_session(
    State(state): StateExtractor,
    request: Request,
    next: Next,
) -> Response {
    if is_authenticated(&state, request.headers()) {
        return next.run(request).await;
    }
    // A redirect after the sign-in can repeat only a GET request.
    let return_url = match request.uri().path_and_query() {
        Some(path_and_query) if request.method() == Method::GET => path_and_query.as_str(),
        _ => "",
    };
    redirect_to(&build_url("/sign-in", &[("next", return_url)]))
}

/// Returns the field `next` if it is a path on this server, and otherwise `/`. This prevents an
/// open redirect.
fn get_return_url(fields: &FormFields) -> &str {
    fields.get("next").filter(|url| is_local_path(url)).unwrap_or("/")
}

fn is_local_path(url: &str) -> bool {
    url.starts_with('/')
        && !url.starts_with("//")
        && url.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'\\')
}

fn render_form(fields: &FormFields, error: Option<&Problem>) -> Response {
    let content = html! {
        (render_error_alert(error))
        form #sign-in-form .stack method="post" action="/sign-in" {
            input type="hidden" name="next" value=(get_return_url(fields));
            label {
                "Token"
                input type="password" name="token" autocomplete="current-password"
                    required autofocus;
            }
            p.hint { "Enter the server's " code { "RUNTREE_TOKEN" } "." }
            button.primary { "Sign in" }
        }
    };
    set_form_status(render_standalone_page("Sign in", content), error)
}

pub(super) async fn show_form(
    State(state): StateExtractor,
    headers: HeaderMap,
    fields: FormFields,
) -> Response {
    if is_authenticated(&state, &headers) {
        redirect_to(get_return_url(&fields))
    } else {
        render_form(&fields, None)
    }
}

pub(super) async fn sign_in(
    State(state): StateExtractor,
    headers: HeaderMap,
    fields: FormFields,
) -> Response {
    let token = fields.get_or_empty("token");
    if !auth::is_valid_token(&state, token) {
        return render_form(&fields, Some(&Code::Denied.with_message("the token is incorrect")));
    }
    let expiry_seconds = state.client.now().as_second() + SESSION_TTL.as_secs() as i64;
    let cookie_value = format!("{expiry_seconds}.{}", sign_session(token, expiry_seconds));
    let mut response = redirect_to(get_return_url(&fields));
    set_session_cookie(&mut response, &state, &headers, &cookie_value, SESSION_TTL);
    response
}

pub(super) async fn sign_out(State(state): StateExtractor, headers: HeaderMap) -> Response {
    let mut response = redirect_to("/sign-in");
    set_session_cookie(&mut response, &state, &headers, "", Duration::ZERO);
    response
}

fn set_session_cookie(
    response: &mut Response,
    state: &ServerState,
    request_headers: &HeaderMap,
    value: &str,
    max_age: Duration,
) {
    let mut cookie = format!(
        "{}={value}; Max-Age={}; Path=/; HttpOnly; SameSite=Strict",
        get_cookie_name(state),
        max_age.as_secs()
    );
    // The server has no TLS, so only `Origin` shows that the browser uses an HTTPS proxy.
    let origin = get_header_text(request_headers, "origin");
    if origin.is_some_and(|origin| origin.starts_with("https://")) {
        cookie.push_str("; Secure");
    }
    if let Ok(header_value) = cookie.parse() {
        response.headers_mut().insert(header::SET_COOKIE, header_value);
    }
}
