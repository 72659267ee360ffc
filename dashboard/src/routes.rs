//! The routes that the page and Prometheus fetch from.
//!
//! In a small fleet these share a thread with the run's steps, so files are read and answers written on another.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::{Path, Query, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use brood_coordinator::folder::{Kind, read_latest, unix_time};
use brood_gateway::{Gateway, Routes};
use brood_proto::Error;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::curves::Window;
use super::fleet::{CachedFleet, FleetStatus};
use super::run::{Overview, WatchedRun};
use super::{MOST_WORKERS, assets, prometheus};

/// A request reads new lines for this long. The page shows a long run's first steps while it asks for more.
const READING_TIME: Duration = Duration::from_millis(300);

const JSON: &str = "application/json";

struct Watched {
    fleet: Option<CachedFleet>,
    /// One request reads at a time, so any number of them take one thread and one core.
    runs: Arc<Mutex<Vec<WatchedRun>>>,
}

type Shared = State<Arc<Watched>>;

struct Failed(StatusCode, String);

impl From<Error> for Failed {
    fn from(error: Error) -> Self {
        Self(StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
    }
}

impl IntoResponse for Failed {
    fn into_response(self) -> Response {
        (self.0, answer(JSON, json!({ "error": { "message": self.1 } }).to_string())).into_response()
    }
}

pub(super) fn routes(fleet: Option<CachedFleet>, runs: Vec<WatchedRun>) -> Routes {
    let router = Router::new()
        .route("/dashboard/state", get(state))
        .route("/dashboard/runs/{run}/curves", get(curves))
        .route("/dashboard/runs/{run}/story", get(story));
    let router = if fleet.is_some() { router.route("/metrics", get(metrics)) } else { router };
    let clients = router.with_state(Arc::new(Watched { fleet, runs: Arc::new(Mutex::new(runs)) }));
    Routes { public: assets::routes(), clients, ..Routes::default() }
}

fn answer(kind: &'static str, body: String) -> Response {
    let kind = [(header::CONTENT_TYPE, kind), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
    (kind, [(header::CACHE_CONTROL, "no-store")], body).into_response()
}

fn json_answer(value: &impl Serialize) -> Result<Response, Failed> {
    Ok(answer(JSON, serde_json::to_string(value).expect("every key is text")))
}

fn stopping() -> Failed {
    Failed(StatusCode::SERVICE_UNAVAILABLE, "the coordinator is stopping".into())
}

fn pick(runs: &mut [WatchedRun], index: usize) -> Result<&mut WatchedRun, Failed> {
    runs.get_mut(index).ok_or_else(|| Failed(StatusCode::NOT_FOUND, format!("there is no run {index}")))
}

impl Watched {
    /// Runs `job` off this thread, and tells it when to stop reading.
    async fn read(
        &self,
        job: impl FnOnce(&mut [WatchedRun], Instant) -> Result<Response, Failed> + Send + 'static,
    ) -> Result<Response, Failed> {
        let mut runs = self.runs.clone().lock_owned().await;
        tokio::task::spawn_blocking(move || job(&mut runs, Instant::now() + READING_TIME))
            .await
            .map_err(|_| stopping())?
    }

    async fn fleet(&self) -> Result<Option<(Arc<FleetStatus>, Gateway)>, Failed> {
        let Some(fleet) = &self.fleet else { return Ok(None) };
        Ok(Some((fleet.status().await.ok_or_else(stopping)?, fleet.gateway().clone())))
    }
}

async fn state(State(watched): Shared) -> Result<Response, Failed> {
    let fleet = watched.fleet().await?;
    let job = move |runs: &mut [WatchedRun], deadline| {
        let runs: Vec<Overview> = runs.iter_mut().map(|run| run.overview(deadline)).collect();
        json_answer(&json!({ "fleet": fleet.map(|(roster, gateway)| describe(&roster, &gateway)), "runs": runs }))
    };
    watched.read(job).await
}

fn describe(FleetStatus { status, decoders }: &FleetStatus, gateway: &Gateway) -> Value {
    let timed = |(time, event)| {
        let mut event = json!(Kind::from(event));
        event["time"] = unix_time(time).into();
        event
    };
    let listed = [&status.workers, decoders].map(|workers| workers.iter().take(MOST_WORKERS));
    json!({
        "phase": status.phase,
        "update": status.update,
        "workers": listed.into_iter().flatten().collect::<Vec<_>>(),
        "worker_count": status.workers.len() + decoders.len(),
        "models": status.models,
        "usage": gateway.usage(),
        "events": gateway.events().into_iter().rev().map(timed).collect::<Vec<_>>(),
    })
}

async fn curves(State(watched): Shared, Path(run): Path<usize>, window: Query<Window>) -> Result<Response, Failed> {
    watched.read(move |runs, _| json_answer(&pick(runs, run)?.points(window.0)?)).await
}

async fn story(State(watched): Shared, Path(run): Path<usize>) -> Result<Response, Failed> {
    watched.read(move |runs, deadline| json_answer(pick(runs, run)?.story(deadline)?)).await
}

async fn metrics(State(watched): Shared) -> Result<Response, Failed> {
    let (roster, gateway) = watched.fleet().await?.ok_or_else(stopping)?;
    let job = move |runs: &mut [WatchedRun], deadline| {
        let mut page = prometheus::Page::new();
        if let Some(run) = runs.first_mut() {
            page.run(&roster.status, read_latest(run.dir())?.as_ref(), run.story(deadline)?);
        }
        page.headcount(&roster);
        page.trainers(&roster.status.workers);
        page.models(&gateway.usage());
        Ok(answer(prometheus::CONTENT_TYPE, page.finish()))
    };
    watched.read(job).await
}
