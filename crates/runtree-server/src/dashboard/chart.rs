//! Renders an activity's [`TimeSeries`] as SVG sparklines.

use maud::{Html, html};

use crate::sampler::{ONE_MINUTE_SAMPLE_COUNT, TimeSeries};

// The dimensions are in pixels. The y axis points down.
const WIDTH: f64 = 120.0;
const HEIGHT: f64 = 24.0;
/// The y coordinate of zero.
const BASELINE_Y: f64 = 23.0;
/// The distance from the baseline to the maximum value. The margin above it fits the stroke.
const PLOT_HEIGHT: f64 = 21.0;

struct Series {
    /// The CSS class, which sets the color.
    class: &'static str,
    /// Oldest first.
    values: Vec<f64>,
}

pub(super) fn render_backlog_chart(time_series: &TimeSeries) -> Html {
    render_chart(&[Series { class: "pending", values: time_series.get_backlog_values() }])
}

pub(super) fn render_throughput_chart(time_series: &TimeSeries) -> Html {
    render_chart(&[
        Series { class: "succeeded", values: time_series.compute_end_rates() },
        Series { class: "failed", values: time_series.compute_failure_rates() },
    ])
}

/// Renders `series_list` on a shared y axis.
fn render_chart(series_list: &[Series]) -> Html {
    let all_values = series_list.iter().flat_map(|series| &series.values).copied();
    let max_value = all_values.fold(f64::MIN_POSITIVE, f64::max);
    let view_box = format!("0 0 {WIDTH} {HEIGHT}");
    html! {
        svg.chart viewBox=(view_box) width=(WIDTH) height=(HEIGHT) aria-hidden="true" {
            line x1="0" y1=(BASELINE_Y) x2=(WIDTH) y2=(BASELINE_Y) {}
            @for series in series_list {
                @if series.values.iter().any(|value| *value > 0.0) {
                    (render_series(series, max_value))
                }
            }
        }
    }
}

/// Renders a line and the area under it. The newest value is at the right edge, and the x axis
/// covers at least one minute.
fn render_series(series: &Series, max_value: f64) -> Html {
    let value_count = series.values.len();
    let x_step = WIDTH / (value_count.max(ONE_MINUTE_SAMPLE_COUNT) - 1) as f64;
    let first_x = WIDTH - x_step * value_count.saturating_sub(1) as f64;
    let mut line_points = String::new();
    for (index, value) in series.values.iter().enumerate() {
        let x = first_x + x_step * index as f64;
        let y = BASELINE_Y - PLOT_HEIGHT * value / max_value;
        line_points += &format!("{x:.1},{y:.1} ");
    }
    let area_points = format!("{first_x:.1},{BASELINE_Y} {line_points}{WIDTH},{BASELINE_Y}");
    html! {
        g class=(series.class) {
            polygon points=(area_points) {}
            polyline points=(line_points) {}
        }
    }
}
