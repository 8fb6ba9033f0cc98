//! Cases for command and Python activities, instances, batch flows, limiters and parameters.

use std::{
    fs::File,
    io::{BufWriter, Write},
    process::Stdio,
    time::Instant,
};

use futures_util::{StreamExt, TryStreamExt, stream};
use runtree::{Json, Result};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
};

use super::support::{
    encode_inputs, format_peak_memory, format_throughput, run_cli, wait_for_success,
};
use crate::{
    activities::{
        CALL_SEQUENCE, CONCURRENCY_LIMITED_ADD, FEATURES_VARIABLE, KEY_LIMITED_ADD,
        RATE_LIMITED_ADD, UPDATE_PARAMETER,
    },
    harness::{self, check_condition, check_equal},
    systems::{celery, runtree::Runtree},
    workload::{Input, Workload, sum_expected_outputs},
};

/// Starts a worker whose `runtree.toml` is `config`. In it, `PYTHON` is replaced by the `command`
/// key that runs `python/activities.py`.
async fn start_with_config(config: &str) -> Result<Runtree> {
    let mut system = Runtree::connect(&[]).await?;
    let crate_directory = env!("CARGO_MANIFEST_DIR");
    let python = harness::read_env_variable("BENCH_PYTHON")?;
    let command = format!("command = ['{python}', '-B', '{crate_directory}/python/activities.py']");
    let config_path = system.directory.path().join("runtree.toml");
    std::fs::write(config_path, config.replace("PYTHON", &command))?;
    let sdk_directory = format!("{crate_directory}/../../sdk/python");
    system.start_worker(&[(FEATURES_VARIABLE, "yes"), ("PYTHONPATH", &sdk_directory)]).await?;
    Ok(system)
}

/// The `bulk` workload with a Python function in a persistent process, compared with Celery.
pub async fn measure_python(run_count: i64) -> Result<String> {
    let system =
        start_with_config("[activity.'python/add']\nPYTHON\nkeep_active = 'worker'").await?;
    let inputs = encode_inputs(run_count)?;
    let started_at = Instant::now();
    let outputs = system.client.call_all("python/add", inputs).await?;
    let throughput = format_throughput(run_count, started_at);
    let are_correct = outputs.iter().map(Json::decode::<i64>).eq((5..run_count + 5).map(Ok));
    check_condition(are_correct, "an output is incorrect")?;
    drop(system);

    let celery_rate =
        celery::measure_workload(Workload::Bulk, Workload::Bulk.get_root_count()).await?;
    Ok(format!("{throughput}; Celery {}", Workload::Bulk.format_value(celery_rate)))
}

/// Sequential calls of an activity whose instance takes 50 ms to load, without and with reuse.
pub async fn measure_instance_reuse(call_count: i64) -> Result<String> {
    let expected_sum = sum_expected_outputs(call_count);
    let mut measurements = Vec::new();
    for (label, reuses_instance) in [("new instances", false), ("reused instance", true)] {
        let lifetime_key = if reuses_instance { "keep_active = 'sequence'" } else { "" };
        let config = format!(
            "[activity.'python/caller']\nPYTHON\n[activity.costly]\nPYTHON\n{lifetime_key}"
        );
        let system = start_with_config(&config).await?;

        let started_at = Instant::now();
        let sum = system.client.call(CALL_SEQUENCE, (call_count, reuses_instance)).await?;
        check_equal("the sum in Rust", sum, expected_sum)?;
        let rust_seconds = started_at.elapsed().as_secs_f64();

        let started_at = Instant::now();
        let output = system.client.call("python/caller", Json::encode(&call_count)?).await?;
        check_equal("the sum in Python", output.decode()?, expected_sum)?;
        let python_seconds = started_at.elapsed().as_secs_f64();

        measurements
            .push(format!("{label}: Rust {rust_seconds:.2} s, Python {python_seconds:.2} s"));
    }
    Ok(measurements.join("; "))
}

/// A batch flow whose items the command line reads from a file.
pub async fn measure_batch_flow(item_count: i64) -> Result<String> {
    let system = start_with_config("[flow.all]\neach = 'add'").await?;
    let mut file = BufWriter::new(File::create(system.directory.path().join("items.jsonl"))?);
    for number in 0..item_count {
        writeln!(file, "{}", Json::encode(&Input::new(number))?)?;
    }
    drop(file);

    let started_at = Instant::now();
    let mut submitter = system
        .build_command()?
        .args(["flow", "run", "all", "--items", "items.jsonl", "--wait"])
        .stdout(Stdio::piped())
        .spawn()?;
    let stdout = submitter.stdout.take().ok_or("the command's standard output is not piped")?;
    let mut output_lines = BufReader::new(stdout).lines();
    // The command prints the id once it has stored every item.
    let flow_id = output_lines.next_line().await?.ok_or("the command printed no run id")?;
    let submit_seconds = started_at.elapsed().as_secs_f64();
    let submitter_megabytes = harness::read_memory_bytes(&submitter, "VmHWM")? / 1e6;
    check_condition(submitter.wait().await?.success(), "the flow did not succeed")?;
    let throughput = format_throughput(item_count, started_at);

    let progress = run_cli(&system, &["flow", "progress", &flow_id]).await?;
    check_equal("the progress", progress, vec![format!("{item_count} 0 {item_count}")])?;
    Ok(format!(
        "{throughput}; stored in {submit_seconds:.2} s and {submitter_megabytes:.1} MB; worker's \
         peak {}",
        format_peak_memory(&system)?
    ))
}

pub async fn measure_limiters(size: i64) -> Result<String> {
    let system = start_with_config("").await?;
    let mut measurements = Vec::new();
    for (label, activity, run_count, key_count) in [
        ("one key", KEY_LIMITED_ADD, size / 10, 1),
        ("a key per run", KEY_LIMITED_ADD, size, size),
        ("100 at once", CONCURRENCY_LIMITED_ADD, size, 1),
        ("5,000/s", RATE_LIMITED_ADD, size, 1),
    ] {
        // The padding is the key of `KEY_LIMITED_ADD`'s limiter.
        let inputs = (0..run_count)
            .map(|number| Input { number, padding: (number % key_count).to_string() });
        let started_at = Instant::now();
        let run_ids = system.client.start_all(activity, inputs).await?;
        wait_for_success(&system, run_ids).await?;
        measurements.push(format!("{label} {}", format_throughput(run_count, started_at)));
    }
    Ok(measurements.join("; "))
}

pub async fn measure_parameters(update_count: i64) -> Result<String> {
    let system = Runtree::start(&[]).await?;
    let started_at = Instant::now();
    system.client.call(UPDATE_PARAMETER, update_count).await?;
    Ok(format!("a set and a get, {}", format_throughput(update_count, started_at)))
}

/// Runs `cat`, eight at a time: as a command activity, and then spawned directly as a baseline.
pub async fn measure_command_activities(run_count: i64) -> Result<String> {
    let mut system = Runtree::connect(&[("slots", "8")]).await?;
    let config_path = system.directory.path().join("runtree.toml");
    std::fs::write(config_path, "[activity.cat]\ncommand = ['cat']")?;
    system.start_worker(&[]).await?;
    let inputs = encode_inputs(run_count)?;

    let started_at = Instant::now();
    let echoes_inputs = system.client.call_all("cat", inputs.clone()).await? == inputs;
    check_condition(echoes_inputs, "an output differs from its input")?;
    let activity_throughput = format_throughput(run_count, started_at);

    let started_at = Instant::now();
    let spawn_cat =
        |_| tokio::spawn(async { Command::new("cat").stdin(Stdio::piped()).output().await });
    let outputs: Vec<_> =
        stream::iter(0..run_count).map(spawn_cat).buffer_unordered(8).try_collect().await?;
    let success_count = outputs.iter().flatten().filter(|output| output.status.success()).count();
    check_equal("the number of successful processes", success_count as i64, run_count)?;
    Ok(format!("{activity_throughput}; baseline {}", format_throughput(run_count, started_at)))
}
