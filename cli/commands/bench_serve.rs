//! `brood bench serve`: streams through HTTP, timed by their clients.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::sync::Barrier;
use std::time::{Duration, Instant};

use brood_proto::{Credentials, Secret, Server, Status};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::failure::{Failure, Result};
use crate::options::BenchServe;
use crate::screen::output;
use crate::screen::progress::count_devices;
use crate::screen::units::{counted, grouped, short, time};

const WARM_UP_TOKENS: usize = 8;

/// A request that has neither an answer nor an error after this long counts as broken.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(600);

/// How one request ended.
enum Outcome {
    Whole(Timing),
    /// With an error in OpenAI's shape.
    Error(String),
    /// In any other way.
    Broken(String),
}

struct Timing {
    sent: Instant,
    first: Instant,
    last: Instant,
    tokens: usize,
}

#[derive(Deserialize)]
struct Chunk {
    usage: Option<Usage>,
    error: Option<ApiError>,
}

#[derive(Deserialize)]
struct Usage {
    completion_tokens: usize,
}

#[derive(Deserialize)]
struct ApiError {
    message: String,
}

#[derive(Serialize)]
struct Report {
    /// The tokens of whole answers over the whole time, prompts and queueing included.
    tokens_per_second: f64,
    /// The median answer's, from its first token to its last.
    stream_tokens_per_second: f64,
    median_first_token_seconds: f64,
    slowest_first_token_seconds: f64,
    device: String,
    model: String,
    streams: u32,
    seconds: f64,
    whole: usize,
    /// How many requests ended with each message.
    errors: BTreeMap<String, usize>,
    broken: BTreeMap<String, usize>,
}

struct Client<'a> {
    flags: &'a BenchServe,
    url: String,
    model: String,
    key: Option<Secret>,
}

pub fn run(flags: &BenchServe) -> Result<()> {
    if let Server::Secure(_) = flags.server {
        return Err(Failure::Usage(
            "bench serve has no --tls-ca; measure a server that was started without --tls-cert".into(),
        ));
    }
    let key = flags.api_key.secret()?;
    let status = brood_proto::status(&flags.server, &Credentials { secret: key.clone(), tls_ca: None })?;
    let model = choose_model(flags, &status)?;
    let holders = status.workers.iter().filter(|worker| worker.models.contains(&model));
    let device = count_devices(&holders.map(|worker| worker.device.clone()).collect::<Vec<_>>());
    let client = Client { flags, url: format!("http://{}/v1/completions", flags.server.address()?), model, key };

    brood_gateway::allow_many_connections();
    let warm = Barrier::new(flags.streams as usize + 1);
    let (outcomes, seconds) = std::thread::scope(|scope| {
        let client = &client;
        let warm = &warm;
        let clients: Vec<_> = (0..flags.streams).map(|number| scope.spawn(move || client.run(number, warm))).collect();
        warm.wait();
        let began = Instant::now();
        let joined =
            clients.into_iter().flat_map(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        (joined.collect(), began.elapsed().as_secs_f64())
    });
    let report = Report::new(outcomes, seconds, device, &client)?;
    output::result(&flags.output, &report, &report.text(flags))?;
    if report.broken.is_empty() {
        Ok(())
    } else {
        Err(Failure::Other("some requests had neither an answer nor an error".into()))
    }
}

fn choose_model(flags: &BenchServe, status: &Status) -> Result<String> {
    match (&flags.model, &status.models[..]) {
        (Some(name), models) if models.contains(name) => Ok(name.clone()),
        (None, [only]) => Ok(only.clone()),
        (_, []) => Err(Failure::Usage(format!("{} serves no model", flags.server))),
        (_, models) => Err(Failure::Usage(format!("give --model one of the served names: {}", models.join(", ")))),
    }
}

impl Client<'_> {
    fn run(&self, number: u32, warm: &Barrier) -> Vec<Outcome> {
        let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).max_redirects(0);
        let agent = config.timeout_global(Some(REQUEST_TIMEOUT)).build().new_agent();
        let ask = |round: u32, tokens| {
            let seed = u64::from(number) << 32 | u64::from(round);
            self.ask(&agent, seed, tokens).unwrap_or_else(|cause| Outcome::Broken(cause.to_string()))
        };
        ask(0, WARM_UP_TOKENS.min(self.flags.max_tokens));
        warm.wait();
        (1..=self.flags.rounds).map(|round| ask(round, self.flags.max_tokens)).collect()
    }

    fn ask(
        &self,
        agent: &ureq::Agent,
        seed: u64,
        tokens: usize,
    ) -> std::result::Result<Outcome, Box<dyn std::error::Error>> {
        // Every vocabulary has the ids below 256.
        let prompt: Vec<_> =
            (0..self.flags.prompt_tokens as u64).map(|at| brood_es::noise::split_mix(seed, at) % 256).collect();
        let body = json!({
            "model": self.model, "prompt": prompt, "max_tokens": tokens, "temperature": self.flags.temperature,
            "seed": seed, "ignore_eos": true, "stream": true, "stream_options": { "include_usage": true },
        });
        let request = agent.post(&self.url).content_type("application/json");
        let request = self.key.iter().fold(request, |request, key| request.header("authorization", key.header()));
        let sent = Instant::now();
        let response = request.send(body.to_string())?;
        let mut timing = Timing { sent, first: Instant::now(), last: sent, tokens: 0 };
        let mut done = false;
        for line in BufReader::new(response.into_body().into_reader()).lines() {
            match line?.trim_start_matches("data: ") {
                "" => {}
                "[DONE]" => (timing.last, done) = (Instant::now(), true),
                data => match serde_json::from_str(data)? {
                    Chunk { error: Some(error), .. } => return Ok(Outcome::Error(error.message)),
                    Chunk { usage, .. } => timing.tokens = usage.map_or(0, |usage| usage.completion_tokens),
                },
            }
        }
        if done { Ok(Outcome::Whole(timing)) } else { Err("the stream ended without [DONE]".into()) }
    }
}

impl Report {
    fn new(outcomes: Vec<Outcome>, seconds: f64, device: String, client: &Client) -> Result<Self> {
        let mut whole = Vec::new();
        let mut errors = BTreeMap::new();
        let mut broken = BTreeMap::new();
        for outcome in outcomes {
            match outcome {
                Outcome::Whole(timing) => whole.push(timing),
                Outcome::Error(message) => *errors.entry(message).or_default() += 1,
                Outcome::Broken(cause) => *broken.entry(cause).or_default() += 1,
            }
        }
        if let Some(cause) = errors.keys().chain(broken.keys()).next().filter(|_| whole.is_empty()) {
            return Err(Failure::Other(format!("no request was answered: {cause}")));
        }
        let sorted = |measure: fn(&Timing) -> f64| {
            let mut values: Vec<_> = whole.iter().map(measure).collect();
            values.sort_by(f64::total_cmp);
            values
        };
        let waits = sorted(|it| (it.first - it.sent).as_secs_f64());
        let speeds = sorted(|it| it.tokens.saturating_sub(1) as f64 / (it.last - it.first).as_secs_f64().max(1e-9));
        Ok(Self {
            tokens_per_second: whole.iter().map(|it| it.tokens).sum::<usize>() as f64 / seconds,
            stream_tokens_per_second: speeds[speeds.len() / 2],
            median_first_token_seconds: waits[waits.len() / 2],
            slowest_first_token_seconds: waits[waits.len() - 1],
            device,
            model: client.model.clone(),
            streams: client.flags.streams,
            seconds,
            whole: whole.len(),
            errors,
            broken,
        })
    }

    fn text(&self, flags: &BenchServe) -> String {
        let streams = counted(self.streams.into(), "stream");
        let rounds = counted(flags.rounds.into(), "request");
        let median = time(self.median_first_token_seconds);
        let slowest = time(self.slowest_first_token_seconds);
        let measured = [
            ("model", format!("{} on {}", self.model, self.device)),
            ("load", format!("{streams} of {rounds}, each of {} + {} tokens", flags.prompt_tokens, flags.max_tokens)),
            (
                "speed",
                format!("{} tokens/s over {}, prompts included", short(self.tokens_per_second), time(self.seconds)),
            ),
            ("a stream", format!("{} tokens/s after its first token (median)", short(self.stream_tokens_per_second))),
            ("first token", format!("{median} (median), {slowest} (slowest)")),
            ("whole", grouped(self.whole as u64)),
        ];
        let others = [("error", &self.errors), ("broken", &self.broken)].into_iter().flat_map(|(name, counts)| {
            counts.iter().map(move |(message, &count)| (name, format!("{}: {message}", grouped(count as u64))))
        });
        output::fields(measured.into_iter().chain(others))
    }
}
