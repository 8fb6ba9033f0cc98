//! The HTML document and the navigation header around every page.

use axum::{
    http::StatusCode,
    response::{self, IntoResponse, Redirect, Response},
};
use maud::{DOCTYPE, Html, html};
use runtree::Problem;

use crate::state::ServerState;

/// An entry of the navigation menu.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Section {
    Overview,
    Runs,
    Flows,
    Inboxes,
    Triggers,
    Rejected,
    Start,
}

/// The label and the path of each section, in display order.
const MENU: [(Section, &str, &str); 7] = [
    (Section::Overview, "Overview", "/"),
    (Section::Runs, "Runs", "/runs"),
    (Section::Flows, "Flows", "/flows"),
    (Section::Inboxes, "Inboxes", "/inboxes"),
    (Section::Triggers, "Triggers", "/triggers"),
    (Section::Rejected, "Rejected", "/rejected"),
    (Section::Start, "Start", "/start"),
];

/// Renders a page with the navigation header, in which `current_section` is highlighted.
pub(super) fn render_page(
    state: &ServerState,
    current_section: Section,
    title: &str,
    content: Html,
) -> Response {
    let has_amqp_broker = state.client.settings().amqp_url.is_some();
    let search_label = "Find a run by id or key";
    let body = html! {
        a.skip-link href="#main" { "Skip to the content" }
        header {
            (render_logo())
            nav aria-label="Sections" {
                @for (section, label, path) in MENU {
                    @if section != Section::Rejected || has_amqp_broker {
                        @let aria_current = (section == current_section).then_some("page");
                        a href=(path) aria-current=[aria_current] { (label) }
                    }
                }
            }
            form role="search" action="/runs" {
                input type="search" name="find" placeholder=(search_label)
                    aria-label=(search_label);
            }
            @if state.get_token().is_some() {
                form method="post" action="/sign-out" { button.borderless { "Sign out" } }
            }
        }
        p #stale-notice .notice.danger role="alert" hidden {
            "This page is out of date, because the last refresh failed."
        }
        main #main { (content) }
    };
    render_document(title, body)
}

/// Renders a narrow page without the navigation header.
pub(super) fn render_standalone_page(title: &str, content: Html) -> Response {
    let body = html! {
        main.standalone {
            (render_logo())
            h1 { (title) }
            (content)
        }
    };
    render_document(title, body)
}

fn render_document(title: &str, body: Html) -> Response {
    let document = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · runtree" }
                link rel="icon" href="/assets/icon.svg";
                link rel="stylesheet" href="/assets/style.css";
                script src="/assets/live.js" defer {}
            }
            body { (body) }
        }
    };
    response::Html(document.into_string()).into_response()
}

fn render_logo() -> Html {
    html! {
        a.logo href="/" {
            img src="/assets/icon.svg" alt="" width="20" height="20";
            "runtree"
        }
    }
}

/// Sets the status of `page` to 400 if it shows a form again because of `error`.
pub(super) fn set_form_status(mut page: Response, error: Option<&Problem>) -> Response {
    if error.is_some() {
        *page.status_mut() = StatusCode::BAD_REQUEST;
    }
    page
}

pub(super) fn redirect_to(url: &str) -> Response {
    Redirect::to(url).into_response()
}
