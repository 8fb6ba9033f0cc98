//! A parent that runs children sequentially, and then starts one more without waiting for it.
//!
//!     cargo run --bin sequence -- run sequence --input '{"count": 3, "text": "Demo"}'

use runtree::{Activity, Context, Outcome, Result};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct Input {
    count: i64,
    text: String,
}

const SEQUENCE: Activity<Input, Vec<i64>> = Activity::new("sequence").required(&["count", "text"]);
const ADD_FIVE: Activity<i64, i64> = Activity::new("add-five").attempts(3);
const LABEL: Activity<String, String> = Activity::new("label");

async fn run_sequence(cx: Context, Input { count, text }: Input) -> Result<Vec<i64>> {
    let mut sums = Vec::new();
    for number in 1..=count {
        let child_id = cx.start(ADD_FIVE, number).await?;
        match cx.wait(child_id).await? {
            Outcome::Succeeded(sum) => sums.push(sum),
            outcome => cx.log(format!("add-five for {number} ended as {}", outcome.status())),
        }
        cx.progress(number as u64, count as u64);
    }
    cx.start(LABEL, text).await?;
    Ok(sums)
}

async fn add_five(_: Context, number: i64) -> Result<i64> {
    Ok(number + 5)
}

async fn build_label(_: Context, text: String) -> Result<String> {
    Ok(text + "Activity")
}

fn main() -> std::process::ExitCode {
    runtree_cli::main(async |worker| {
        Ok(worker
            .register(SEQUENCE, run_sequence)
            .register(ADD_FIVE, add_five)
            .register(LABEL, build_label))
    })
}
