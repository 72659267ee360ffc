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
use brood_coordinator::Viewers;
use brood_coordinator::folder::{EventKind, read_latest, unix_time};
use brood_gateway::{Gateway, Routes};
use brood_proto::Error;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::curves::Window;
use super::fleet::{CachedFleet, FleetStatus};
use super::run::{Overview, WatchedRun};
use super::{MAX_WORKERS, RunFolders, assets, prometheus};

/// A request reads new lines for this long. The page shows a long run's first steps while it asks for more.
const READING_TIME: Duration = Duration::from_millis(300);

/// A coordinator that no longer gives a status has its folder saved well within this time.
const SAVING_TIME: Duration = Duration::from_secs(5);

const JSON: &str = "application/json";

struct Watched {
    fleet: Option<CachedFleet>,
    /// One request reads at a time, so any number of them take one thread and one core.
    runs: Arc<Mutex<RunFolders>>,
}

type Shared = State<Arc<Watched>>;

struct HttpError(StatusCode, String);

impl From<Error> for HttpError {
    fn from(error: Error) -> Self {
        Self(StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        (self.0, answer(JSON, json!({ "error": { "message": self.1 } }).to_string())).into_response()
    }
}

pub(super) fn routes(fleet: Option<CachedFleet>, runs: RunFolders) -> Routes {
    let router = Router::new()
        .route("/dashboard/state", get(state))
        .route("/dashboard/pause", get(pause))
        .route("/dashboard/runs/{run}/curves", get(curves))
        .route("/dashboard/runs/{run}/tuning", get(tuning))
        .route("/dashboard/runs/{run}/story", get(timeline));
    let router = if fleet.is_some() { router.route("/metrics", get(metrics)) } else { router };
    let clients = router.with_state(Arc::new(Watched { fleet, runs: Arc::new(Mutex::new(runs)) }));
    Routes { public: assets::routes(), clients, ..Routes::default() }
}

fn answer(kind: &'static str, body: String) -> Response {
    let kind = [(header::CONTENT_TYPE, kind), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
    (kind, [(header::CACHE_CONTROL, "no-store")], body).into_response()
}

fn json_answer(value: &impl Serialize) -> Result<Response, HttpError> {
    Ok(answer(JSON, serde_json::to_string(value).expect("every key is text")))
}

fn stopping() -> HttpError {
    HttpError(StatusCode::SERVICE_UNAVAILABLE, "the coordinator is stopping".into())
}

fn run_at(folders: &mut RunFolders, number: usize) -> Result<&mut WatchedRun, HttpError> {
    let run = folders.runs.iter_mut().find(|run| run.number == number);
    run.ok_or_else(|| HttpError(StatusCode::NOT_FOUND, format!("there is no run {number}")))
}

impl Watched {
    /// Runs `job` off this thread, and tells it when to stop reading.
    async fn read(
        &self,
        job: impl FnOnce(&mut RunFolders, Instant) -> Result<Response, HttpError> + Send + 'static,
    ) -> Result<Response, HttpError> {
        let mut runs = self.runs.clone().lock_owned().await;
        tokio::task::spawn_blocking(move || job(&mut runs, Instant::now() + READING_TIME))
            .await
            .map_err(|_| stopping())?
    }

    fn viewers(&self) -> Option<&Viewers> {
        self.fleet.as_ref()?.viewers()
    }

    async fn fleet(&self) -> Result<Option<(Arc<FleetStatus>, Gateway)>, HttpError> {
        let Some(fleet) = &self.fleet else { return Ok(None) };
        Ok(Some((fleet.status().await.ok_or_else(stopping)?, fleet.gateway().clone())))
    }
}

async fn state(State(watched): Shared) -> Result<Response, HttpError> {
    let fleet = watched.fleet().await;
    if let (Err(_), Some(viewers)) = (&fleet, watched.viewers()) {
        viewers.wait_for_end(SAVING_TIME).await;
    }
    let has_ended = watched.viewers().is_some_and(Viewers::has_ended);
    let tells_of_end = watched.viewers().is_some();
    let fleet = if has_ended { None } else { fleet? };
    let job = move |folders: &mut RunFolders, deadline| {
        folders.look_again();
        let mut runs: Vec<Overview> = folders.runs.iter_mut().map(|run| run.overview(deadline)).collect();
        for run in runs.iter_mut().filter(|run| has_ended && run.phase != "finished") {
            run.phase = "stopped";
        }
        json_answer(&json!({
            "fleet": fleet.map(|(fleet, gateway)| describe(&fleet, &gateway)),
            "runs": runs,
            "runs_left_out": folders.left_out,
            "tells_of_end": tells_of_end,
            "has_ended": has_ended,
        }))
    };
    watched.read(job).await
}

/// A page's wait between two refreshes.
#[derive(Deserialize)]
struct Pause {
    /// Tells it from other pages.
    page: u64,
    milliseconds: u64,
    has_seen_end: bool,
}

async fn pause(State(watched): Shared, Query(pause): Query<Pause>) -> Result<Response, HttpError> {
    match watched.viewers() {
        Some(viewers) if pause.has_seen_end => viewers.release(pause.page),
        Some(viewers) => {
            let limit = Duration::from_millis(pause.milliseconds);
            viewers.expect(pause.page, limit);
            viewers.wait_for_end(limit).await;
        }
        None => {}
    }
    json_answer(&())
}

fn describe(FleetStatus { status, decoders }: &FleetStatus, gateway: &Gateway) -> Value {
    let timed = |(time, event)| {
        let mut event = json!(EventKind::from(event));
        event["time"] = unix_time(time).into();
        event
    };
    let listed = [&status.workers, decoders].map(|workers| workers.iter().take(MAX_WORKERS));
    json!({
        "phase": status.phase,
        "update": status.update,
        "round": status.round,
        "workers": listed.into_iter().flatten().collect::<Vec<_>>(),
        "worker_count": status.workers.len() + decoders.len(),
        "models": status.models,
        "usage": gateway.usage(),
        "events": gateway.events().into_iter().rev().map(timed).collect::<Vec<_>>(),
    })
}

async fn curves(State(watched): Shared, Path(run): Path<usize>, window: Query<Window>) -> Result<Response, HttpError> {
    watched.read(move |runs, _| json_answer(&run_at(runs, run)?.points(window.0)?)).await
}

async fn tuning(State(watched): Shared, Path(run): Path<usize>) -> Result<Response, HttpError> {
    watched.read(move |runs, _| json_answer(&run_at(runs, run)?.tuning_series())).await
}

async fn timeline(State(watched): Shared, Path(run): Path<usize>) -> Result<Response, HttpError> {
    watched.read(move |runs, deadline| json_answer(run_at(runs, run)?.timeline(deadline)?)).await
}

async fn metrics(State(watched): Shared) -> Result<Response, HttpError> {
    let (fleet, gateway) = watched.fleet().await?.ok_or_else(stopping)?;
    let table = watched.fleet.as_ref().and_then(CachedFleet::metrics_table).cloned();
    let job = move |folders: &mut RunFolders, deadline| {
        let mut page = prometheus::Page::new();
        if let (Some(run), Some(table)) = (folders.runs.first_mut(), &table) {
            page.run(table, &fleet.status, read_latest(run.dir())?.unwrap_or_default(), run.timeline(deadline)?);
        }
        page.worker_counts(&fleet);
        page.trainers(&fleet.status.workers);
        page.models(&gateway.usage());
        Ok(answer(prometheus::CONTENT_TYPE, page.finish()))
    };
    watched.read(job).await
}
