//! The `bulk`, `single` and `latency` workloads through a coordinator's HTTP API.

use std::{net::TcpListener, ops::Range, time::Instant};

use runtree::{Result, Run};
use serde_json::{Value, json};

use crate::{
    activities::ADD,
    harness,
    systems::runtree::Runtree,
    workload::{Input, System, Workload},
};

/// runtree with one worker and one coordinator, and an HTTP client for the coordinator.
pub struct HttpApi {
    pub system: Runtree,
    http_client: reqwest::Client,
    base_url: String,
}

impl HttpApi {
    pub async fn start() -> Result<Self> {
        let mut system = Runtree::start(&[]).await?;
        // The listener only finds a free port, and is closed at the end of the statement.
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string();
        system.spawn_coordinator(&address)?;
        #[allow(deprecated, reason = "the other provider is a large C build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let http_client = reqwest::Client::builder().no_proxy().build()?;
        let base_url = format!("http://{address}");
        harness::wait_until(async || {
            Ok(http_client.get(format!("{base_url}/readyz")).send().await.is_ok())
        })
        .await?;
        Ok(Self { system, http_client, base_url })
    }

    /// Sends a GET request for `path`, which has no leading slash.
    async fn send_get_request(&self, path: &str) -> Result<reqwest::Response> {
        let response = self.http_client.get(format!("{}/{path}", self.base_url)).send().await?;
        Ok(response.error_for_status()?)
    }

    pub async fn get_text(&self, path: &str) -> Result<String> {
        Ok(self.send_get_request(path).await?.text().await?)
    }

    /// Posts `body` to `/v1/{path}`, and returns the last id in the response.
    pub async fn post_body(&self, path: &str, content_type: &str, body: String) -> Result<String> {
        let response = self
            .http_client
            .post(format!("{}/v1/{path}", self.base_url))
            .header("content-type", content_type)
            .body(body)
            .send()
            .await?;
        let text = response.error_for_status()?.text().await?;
        // A search for the UUID keeps the cost of parsing JSON out of the measurement.
        let (_, suffix) = text.rsplit_once(r#"{"id":""#).ok_or("the response has no id")?;
        Ok(suffix[..36].into())
    }

    /// Submits one run or a list of runs, and returns the id of the last.
    async fn post_runs(&self, body: Value) -> Result<String> {
        self.post_body("runs", "application/json", body.to_string()).await
    }
}

fn build_submission(number: i64) -> Value {
    json!({"activity": ADD.name(), "input": Input::new(number)})
}

impl System for HttpApi {
    async fn submit_roots(&self, workload: Workload, numbers: Range<i64>) -> Result {
        let body = match workload {
            Workload::Single => build_submission(numbers.start),
            _ => numbers.map(build_submission).collect(),
        };
        let last_root_id = self.post_runs(body).await?.parse()?;
        self.system.last_root_id.set(Some(last_root_id));
        Ok(())
    }

    async fn wait_for_results(&self, run_count: i64) -> Result<Instant> {
        self.system.wait_for_results(run_count).await
    }

    async fn read_outputs(&self) -> Result<Vec<i64>> {
        self.system.read_outputs().await
    }

    async fn submit_and_wait(&self, number: i64) -> Result<i64> {
        let run_id = self.post_runs(build_submission(number)).await?;
        let url = format!("{}/v1/runs/{run_id}?wait=30s", self.base_url);
        let body = self.http_client.get(url).send().await?.bytes().await?;
        Ok(serde_json::from_slice::<Run>(&body)?.output.decode()?)
    }
}

pub async fn measure_http_api(run_count: i64) -> Result<String> {
    let baseline = Runtree::start(&[]).await?.measure_workload(Workload::Bulk, run_count).await?;
    let mut measurements =
        vec![format!("bulk from Rust {}", Workload::Bulk.format_value(baseline))];
    for (workload, root_count) in
        [(Workload::Bulk, run_count), (Workload::Single, run_count / 4), (Workload::Latency, 500)]
    {
        harness::reset_redis().await?;
        let api = HttpApi::start().await?;
        let value = workload.measure_system(&api, root_count).await?;
        measurements.push(format!("{} {}", workload.format_name(), workload.format_value(value)));
        if workload == Workload::Bulk {
            for path in ["metrics", "v1/runs?limit=100"] {
                let started_at = Instant::now();
                api.send_get_request(path).await?.bytes().await?;
                let latency_ms = started_at.elapsed().as_secs_f64() * 1e3;
                measurements.push(format!("/{path} {latency_ms:.1} ms"));
            }
        }
    }
    Ok(measurements.join(", "))
}
