//! Cases in which the command line reads a large file.

use std::time::Instant;

use runtree::{Json, Result};

use super::support::{format_throughput, measure_cli, run_cli, wait_for_success};
use crate::{
    harness::{check_condition, check_equal},
    systems::runtree::Runtree,
    workload::Input,
};

/// `runtree start --each` with a JSON Lines file, and then one `runtree call`.
pub async fn measure_start_each(run_count: i64) -> Result<String> {
    let system = Runtree::start(&[]).await?;
    let lines = (0..run_count).map(|number| Ok(serde_json::to_string(&Input::new(number))? + "\n"));
    let path = system.directory.path().join("inputs.jsonl");
    std::fs::write(path, lines.collect::<Result<String>>()?)?;

    let started_at = Instant::now();
    let id_lines = run_cli(&system, &["start", "add", "--each", "inputs.jsonl"]).await?;
    let submit_throughput = format_throughput(run_count, started_at);
    check_equal("the id count", id_lines.len() as i64, run_count)?;
    let run_ids = id_lines.iter().map(|line| line.parse()).collect::<Result<_, _>>()?;
    wait_for_success::<Json>(&system, run_ids).await?;
    let total_throughput = format_throughput(run_count, started_at);

    let input = r#"{"n": 1, "pad": ""}"#;
    let call_duration = measure_cli(&system, &["call", "add", "--input", input], 1).await?;
    Ok(format!(
        "submit {submit_throughput}; all ended {total_throughput}; one call {call_duration}"
    ))
}

/// The last row is invalid, so the command reads the whole file and submits nothing.
pub async fn measure_csv_parsing(row_count: i64) -> Result<String> {
    let system = Runtree::connect(&[]).await?;
    let format_row = |index| {
        format!("{index},\"Lee, Ann\",ann{index}@example.test,{}.50,2027-01-02\n", index % 900)
    };
    let rows: String = (0..row_count).map(format_row).collect();
    let text = format!("id,name,email,amount,date\n{rows}1,\"unclosed\n");
    std::fs::write(system.directory.path().join("rows.csv"), text)?;

    let started_at = Instant::now();
    let output =
        system.build_command()?.args(["start", "add", "--each", "rows.csv"]).output().await?;
    let expected = format!("line {}:", row_count + 2);
    let has_line_number = String::from_utf8(output.stderr)?.contains(&expected);
    check_condition(has_line_number, "the error does not name the last line")?;
    Ok(format_throughput(row_count, started_at))
}

/// `runtree calendar check` with a CSV file of `date_count` distinct dates.
pub async fn measure_calendar_parsing(date_count: i64) -> Result<String> {
    let system = Runtree::connect(&[]).await?;
    let format_row = |index: i64| {
        // Days 1 to 28 exist in every month.
        let day = index % 28 + 1;
        let month = index / 28 % 12 + 1;
        let year = 2027 + index / (28 * 12);
        format!("{index};{day}.{month}.{year};Holiday\n")
    };
    let text: String = (0..date_count).map(format_row).collect();
    std::fs::write(system.directory.path().join("days.csv"), text)?;

    let started_at = Instant::now();
    let line_count = run_cli(&system, &["calendar", "check", "days.csv"]).await?.len() as i64;
    check_equal("the date count", line_count, date_count)?;
    Ok(format_throughput(date_count, started_at))
}
