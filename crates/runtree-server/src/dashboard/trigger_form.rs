//! The form that creates or edits a trigger.

use axum::{
    body::Bytes,
    extract::{Multipart, State, multipart::MultipartError},
};
use jiff::civil::Date;
use maud::{Html, html};
use runtree::{
    Applying, Client, Code, Day, Definition, Definitions, Json, MisfirePolicy, Problem, Trigger,
    calendar, inspect::InboxInfo,
};

use super::{
    components::{render_error_alert, render_message, render_option},
    error::PageResult,
    form::{FormFields, create_invalid_form_error, render_text_input},
    format::join_with_spaces,
    layout::{Section, redirect_to, render_page, set_form_status},
    trigger_calendar::{CalendarUpload, parse_calendar, render_calendar_fieldset},
};
use crate::state::{ServerState, StateExtractor};

/// Shows the form for the trigger in the query parameter `name`, or an empty form without it.
pub(super) async fn show_form(State(state): StateExtractor, query: FormFields) -> PageResult {
    let fields = match query.get("name") {
        Some(trigger_name) => load_trigger_fields(&state.client, trigger_name).await?,
        None => FormFields::default(),
    };
    render_form_page(&state, &fields, &CalendarUpload::Absent, None).await
}

/// Saves the trigger, or shows the form again with a preview or an error.
///
/// The dates of an uploaded calendar are saved only if the user has seen them in a preview.
pub(super) async fn submit_form(State(state): StateExtractor, multipart: Multipart) -> PageResult {
    let (mut fields, file) = read_multipart(multipart).await.map_err(map_multipart_error)?;
    let mut should_save = !fields.has_value("preview");
    let mut upload = CalendarUpload::Absent;
    if let Some(file) = file {
        match parse_calendar(file, &fields).await {
            Ok(calendar) => {
                let date_list = join_with_spaces(calendar.list_dates());
                let was_previewed = date_list == fields.get_or_empty("dates");
                should_save &= was_previewed;
                fields = fields.with_field("dates", &date_list);
                upload = CalendarUpload::Parsed(calendar);
            }
            Err(error) => {
                should_save = false;
                upload = CalendarUpload::Invalid(error);
            }
        }
    }
    let mut save_error = None;
    if should_save {
        match save_trigger(&state.client, &fields).await {
            Ok(()) => return Ok(redirect_to("/triggers")),
            Err(error) => save_error = Some(error),
        }
    }
    render_form_page(&state, &fields, &upload, save_error.as_ref()).await
}

/// Returns the text fields, and the content of the uploaded file if there is one.
async fn read_multipart(
    mut multipart: Multipart,
) -> Result<(FormFields, Option<Bytes>), MultipartError> {
    let mut fields = FormFields::default();
    let mut file = None;
    while let Some(part) = multipart.next_field().await? {
        match part.file_name() {
            // A browser sends an empty file name if no file is selected.
            Some("") => {}
            Some(_) => file = Some(part.bytes().await?),
            None => {
                let name = part.name().unwrap_or_default().to_owned();
                fields.append(&name, &part.text().await?);
            }
        }
    }
    Ok((fields, file))
}

fn map_multipart_error(error: MultipartError) -> Problem {
    create_invalid_form_error(&format!(
        "{}; a calendar file must be at most {} MiB",
        error.body_text(),
        calendar::MAX_FILE_BYTES >> 20
    ))
}

/// Returns the form fields for editing an existing trigger. [`parse_trigger`] is the inverse.
async fn load_trigger_fields(client: &Client, trigger_name: &str) -> Result<FormFields, Problem> {
    let trigger = client.get_trigger(trigger_name).await?;
    // The trigger can refer to its target by UUID, but the form lists names.
    let target = client.find_activity(&trigger.activity).await.ok();
    let target_name = target.as_ref().map_or(&trigger.activity, |definition| &definition.name);
    let is_flow = target.as_ref().is_some_and(|definition| definition.flow.is_some());
    let target_kind = if is_flow { "flow" } else { "activity" };

    let mut fields = FormFields::default();
    fields.append("editing", "yes");
    fields.append("name", &trigger.name);
    fields.append("source", if trigger.cron.is_some() { "cron" } else { "inbox" });
    fields.append("inbox", trigger.inbox.as_deref().unwrap_or_default());
    fields.append("cron", trigger.cron.as_deref().unwrap_or_default());
    if trigger.input != Json::null() {
        fields.append("input", &trigger.input.to_string());
    }
    fields.append("missed", &trigger.missed.to_string());
    fields.append("kind", target_kind);
    fields.append(target_kind, target_name);
    fields.append("timezone", &trigger.timezone);
    fields.append("dates", &join_with_spaces(&trigger.non_working_days));
    if let Some(max_running) = trigger.max_running {
        fields.append("max_running", &max_running.to_string());
    }
    for day in &trigger.weekend {
        fields.append("weekend", &day.to_string());
    }
    Ok(fields)
}

fn parse_trigger(fields: &FormFields) -> Result<Trigger, Problem> {
    let get_required_field = |name: &'static str| {
        fields
            .get(name)
            .ok_or_else(|| Code::InvalidInput.with_message(format!("no {name} is selected")))
    };
    let target_kind = if fields.get("kind") == Some("flow") { "flow" } else { "activity" };
    let trigger = Trigger::new(fields.get_or_empty("name"), get_required_field(target_kind)?);
    let mut trigger = if fields.get("source") == Some("cron") {
        trigger.cron(fields.get_or_empty("cron"), fields.parse_json("input")?)
    } else {
        trigger.inbox(get_required_field("inbox")?)
    };
    // The form always sends a misfire policy, but it applies only to a schedule.
    let misfire_policy = fields.parse("missed")?;
    if trigger.cron.is_some() {
        trigger.missed = misfire_policy.unwrap_or_default();
    }
    trigger.max_running = fields.parse("max_running")?;
    let weekend: Vec<Day> = fields.get_all("weekend").map(str::parse).collect::<Result<_, _>>()?;
    let non_working_days = parse_non_working_days(fields)?;
    Ok(trigger.calendar(fields.get("timezone").unwrap_or("UTC"), &weekend, &non_working_days))
}

fn parse_non_working_days(fields: &FormFields) -> Result<Vec<Date>, Problem> {
    if fields.has_value("no_dates") {
        return Ok(Vec::new());
    }
    let dates: Result<_, jiff::Error> =
        fields.get_or_empty("dates").split_whitespace().map(str::parse::<Date>).collect();
    dates.map_err(|error| create_invalid_form_error(&error.to_string()))
}

async fn save_trigger(client: &Client, fields: &FormFields) -> Result<(), Problem> {
    let mut trigger = parse_trigger(fields)?;
    if let Ok(existing_trigger) = client.get_trigger(&trigger.name).await {
        if !fields.has_value("editing") {
            let message = format!("a trigger named `{}` already exists", trigger.name);
            return Err(Code::InvalidInput.with_message(message));
        }
        // If the target is unchanged, keep the existing reference. It can be a UUID, which stays
        // valid when the activity is renamed.
        let existing_target = client.find_activity(&existing_trigger.activity).await;
        if existing_target.is_ok_and(|definition| definition.name == trigger.activity) {
            trigger.activity = existing_trigger.activity;
        }
    }
    client.apply(&Definitions::default().trigger(trigger), Applying::default()).await?;
    Ok(())
}

async fn render_form_page(
    state: &ServerState,
    fields: &FormFields,
    upload: &CalendarUpload,
    save_error: Option<&Problem>,
) -> PageResult {
    let (inboxes, definitions) =
        tokio::try_join!(state.client.inspect().list_inboxes(), state.client.activities())?;
    let is_editing = fields.has_value("editing");
    let title = if is_editing { "Edit trigger" } else { "New trigger" };
    let content = html! {
        h1 { (title) }
        (render_error_alert(save_error))
        form #trigger-form .stack method="post" action="/trigger" enctype="multipart/form-data" {
            @if is_editing { input type="hidden" name="editing" value="yes"; }
            label {
                "Name"
                input name="name" value=(fields.get_or_empty("name")) readonly[is_editing] required;
            }
            (render_source_fieldset(fields, &inboxes))
            (render_target_fieldset(fields, &definitions))
            (render_calendar_fieldset(fields, upload))
            p.actions {
                button.primary { "Save" }
                button #preview-button name="preview" value="yes" formnovalidate {
                    "Preview the file"
                }
                a href="/triggers" { "Back" }
            }
        }
    };
    let page = render_page(state, Section::Triggers, title, content);
    Ok(set_form_status(page, save_error.or(upload.get_error())))
}

fn render_source_fieldset(fields: &FormFields, inboxes: &[InboxInfo]) -> Html {
    let source_options = [("inbox", "Each item of an inbox"), ("cron", "A schedule")];
    let inbox_names = inboxes.iter().map(|inbox| inbox.name.as_str()).collect();
    let empty_hint = "There are no inboxes. Declare one in `runtree.toml`.";
    html! {
        fieldset {
            legend { "Source" }
            (render_radio_group(fields, "source", source_options))
            (render_conditional_select(fields, "inbox", "Inbox", inbox_names, empty_hint))
            div.columns.show-if-cron {
                (render_text_input(fields, "cron", "Cron expression", "0 6 * * *"))
                (render_text_input(fields, "input", "Input, as JSON", "null"))
                label {
                    "Missed times to run"
                    select name="missed" {
                        @for policy in MisfirePolicy::ALL.iter().map(ToString::to_string) {
                            (render_option(&policy, &policy, fields.get_or_empty("missed")))
                        }
                    }
                }
            }
        }
    }
}

fn render_target_fieldset(fields: &FormFields, definitions: &[Definition]) -> Html {
    let mut activity_names = Vec::new();
    let mut flow_names = Vec::new();
    for definition in definitions.iter().filter(|definition| definition.external) {
        if definition.flow.is_some() {
            flow_names.push(definition.name.as_str());
        } else {
            activity_names.push(definition.name.as_str());
        }
    }
    let render_select = |name, label, values| {
        render_conditional_select(fields, name, label, values, "None is marked `external`.")
    };
    html! {
        fieldset {
            legend { "Target" }
            (render_radio_group(fields, "kind", [("activity", "An activity"), ("flow", "A flow")]))
            div.columns {
                (render_select("activity", "Activity", activity_names))
                (render_select("flow", "Flow", flow_names))
                label {
                    "Maximum concurrent runs"
                    input type="number" name="max_running" min="1" max="1000"
                        value=(fields.get_or_empty("max_running")) placeholder="Unlimited";
                }
            }
        }
    }
}

/// Renders a radio button for each value and label in `options`. The first is the default.
fn render_radio_group(fields: &FormFields, name: &str, options: [(&str, &str); 2]) -> Html {
    let (default_value, _) = options[0];
    let selected_value = fields.get(name).unwrap_or(default_value);
    html! {
        p.actions {
            @for (value, label) in options {
                label.inline {
                    input type="radio" name=(name) value=(value) checked[value == selected_value];
                    (label)
                }
            }
        }
    }
}

/// Renders a `select` for the field `name`. The stylesheet shows it only while the radio button
/// with the value `name` is selected. The field's current value is added if `values` lacks it.
fn render_conditional_select<'a>(
    fields: &'a FormFields,
    name: &'a str,
    label: &str,
    mut values: Vec<&'a str>,
    empty_hint: &str,
) -> Html {
    if let Some(current_value) = fields.get(name)
        && !values.contains(&current_value)
    {
        values.push(current_value);
    }
    html! {
        label.(format!("show-if-{name}")) {
            (label)
            select name=(name) {
                @for value in &values { (render_option(value, value, fields.get_or_empty(name))) }
            }
            @if values.is_empty() { span.hint { (render_message(empty_hint)) } }
        }
    }
}
