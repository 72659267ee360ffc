use brood_es::noise::split_mix;
use brood_proto::wire::generate_response::Kind;
use brood_proto::wire::{
    Empty, Hello, LookupResult, Offer, Progress, ProgressEntry, Token, TokenizerInfoRequest, decode_report, lookup,
    lookup_result, progress_entry, prompt,
};

use super::*;
use crate::error::ErrorKind;
use crate::limits::{MAX_ATTEMPTS, MAX_QUEUED_REQUESTS, MAX_UNREAD_TOKENS};

const TIMEOUT: Duration = Duration::from_secs(6);
const FINISH: Kind = Kind::FinishReason(1);

fn router() -> Router {
    Router::new(TIMEOUT, &[])
}

fn join(router: &mut Router, names: &[&str], slots: u32) -> WorkerId {
    let models = names.iter().map(|&name| ServedModel { name: name.into(), ..ServedModel::default() }).collect();
    offer(router, models, slots).unwrap()
}

fn offer(router: &mut Router, models: Vec<ServedModel>, slots: u32) -> Result<WorkerId, String> {
    let hello = Some(Hello { instance: router.last_id, ..Hello::default() });
    router.admit(Offer { hello, models, slots, serves_run: false })
}

fn ask(router: &mut Router, model: &str, n: u32, delivery: Delivery) -> Result<RequestId, ApiError> {
    let prompts = vec![prompt::Kind::Text("a".into()).into()];
    router.submit(GenerateRequest { model: model.into(), prompts, n: Some(n), ..Default::default() }, delivery)
}

fn stream(router: &mut Router, model: &str) -> RequestId {
    ask(router, model, 1, Delivery::Stream).unwrap()
}

fn token(id: u32) -> Kind {
    Kind::Token(Token { id, ..Token::default() })
}

fn report(router: &mut Router, worker: WorkerId, request: RequestId, choice: u32, kind: Kind) {
    let kind = Some(progress_entry::Kind::Response(GenerateResponse { choice, kind: Some(kind) }));
    let entries = vec![ProgressEntry { id: request.0, kind }];
    router.on_report(worker, Some(decode_report::Kind::Progress(Progress { entries })));
}

fn holder(router: &Router, id: RequestId) -> Option<WorkerId> {
    if let Stage::Running(worker, _) = router.requests[&id].stage { Some(worker) } else { None }
}

fn failure(router: &mut Router, id: RequestId) -> Option<ErrorKind> {
    loop {
        match router.take(id) {
            Polled::Responses(_) => {}
            Polled::End(result) => return result.err().map(|error| error.kind),
            Polled::Nothing => return None,
        }
    }
}

#[test]
fn a_request_goes_to_the_least_loaded_worker_that_has_its_model() {
    let router = &mut router();
    let (small, large) = (join(router, &["x", "y"], 2), join(router, &["x"], 4));
    let holders = ["y", "x", "x", "x", "x", "x", "x", "x"].map(|model| {
        let id = stream(router, model);
        holder(router, id)
    });
    let (small, large) = (Some(small), Some(large));
    assert_eq!(holders, [small, large, large, small, large, large, small, None]);
}

#[test]
fn only_a_request_that_has_sent_nothing_moves_and_not_for_ever() {
    let router = &mut router();
    let first = join(router, &["x"], 4);
    let (begun, unread, whole) =
        (stream(router, "x"), stream(router, "x"), ask(router, "x", 1, Delivery::Whole).unwrap());
    [begun, unread, whole].into_iter().for_each(|id| report(router, first, id, 0, token(1)));
    assert!(matches!((router.take(begun), router.take(whole)), (Polled::Responses(_), Polled::Nothing)));
    router.remove_worker(first, "gone");
    assert_eq!(failure(router, begun), Some(ErrorKind::Unavailable));
    for _ in 1..MAX_ATTEMPTS {
        assert_eq!((router.take(unread), router.take(whole)), (Polled::Nothing, Polled::Nothing));
        let next = join(router, &["x"], 4);
        assert_eq!([unread, whole].map(|id| holder(router, id)), [Some(next); 2]);
        router.remove_worker(next, "gone");
    }
    assert_eq!([unread, whole].map(|id| failure(router, id)), [Some(ErrorKind::Unavailable); 2]);
}

#[test]
fn a_silent_worker_is_dropped_and_its_model_is_awaited_for_a_while() {
    let router = &mut router();
    join(router, &["x"], 1);
    let id = stream(router, "x");
    let mut time_until = |happened: &dyn Fn(&mut Router) -> bool| {
        TICK * (1..)
            .find(|_| {
                happened({
                    router.tick();
                    router
                })
            })
            .unwrap()
    };
    assert_eq!(time_until(&|router| holder(router, id).is_none()), TIMEOUT + 2 * TICK);
    assert_eq!(time_until(&|router| failure(router, id) == Some(ErrorKind::Unavailable)), WORKER_GRACE - TICK);
}

#[test]
fn a_full_queue_refuses_only_those_who_would_wait() {
    let router = &mut router();
    join(router, &["x", "y"], 1);
    let ids: Vec<_> = (0..=MAX_QUEUED_REQUESTS).map(|_| stream(router, "x")).collect();
    assert_eq!(ask(router, "x", 1, Delivery::Stream).unwrap_err().kind, ErrorKind::Busy);
    stream(router, "y");
    router.close(ids[7]);
    stream(router, "x");
}

#[test]
fn a_reader_that_falls_far_behind_gets_an_error_and_loses_its_slot() {
    let router = &mut router();
    let worker = join(router, &["x"], 1);
    let (slow, next) = (stream(router, "x"), stream(router, "x"));
    (0..MAX_UNREAD_TOKENS).for_each(|_| report(router, worker, slow, 0, token(1)));
    assert_eq!(holder(router, next), None);
    report(router, worker, slow, 0, token(1));
    assert_eq!((holder(router, next), failure(router, slow)), (Some(worker), Some(ErrorKind::SlowClient)));
}

#[test]
fn a_worker_that_finishes_a_choice_twice_is_dropped() {
    let router = &mut router();
    let worker = join(router, &["x"], 2);
    let id = ask(router, "x", 2, Delivery::Whole).unwrap();
    (0..2).for_each(|_| report(router, worker, id, 1, FINISH));
    assert_eq!((router.workers.len(), router.take(id)), (0, Polled::Nothing));
}

#[test]
fn the_last_worker_of_a_run_finishes_the_queue_before_it_leaves() {
    let router = &mut router();
    let workers = [(); 2].map(|()| join(router, &[LIVE], 1));
    router.workers.values_mut().for_each(|worker| worker.serves_run = true);
    let ids = [(); 4].map(|()| ask(router, LIVE, 3, Delivery::Whole).unwrap());
    workers.into_iter().for_each(|worker| router.on_report(worker, Some(decode_report::Kind::Leaving(Empty {}))));
    assert_eq!(ids.map(|id| holder(router, id)), [0, 1, 1, 1].map(|worker| Some(workers[worker])));
}

#[test]
fn a_name_is_not_called_unknown_while_its_worker_may_be_reconnecting() {
    let reason = |router: &mut Router| ask(router, "x", 1, Delivery::Whole).unwrap_err().kind;
    for expected in [&[][..], &[LIVE.into()]] {
        let router = &mut Router::new(TIMEOUT, expected);
        for _ in 0..WORKER_GRACE.div_duration_f64(TICK) as u32 {
            assert_eq!(reason(router), ErrorKind::Unavailable);
            router.tick();
        }
        assert_eq!(reason(router), ErrorKind::UnknownModel);
    }
    assert_eq!(reason(&mut Router::new(TIMEOUT, &["own".into()])), ErrorKind::UnknownModel);
}

#[test]
fn a_name_stands_for_one_model_while_it_has_a_worker() {
    let router = &mut router();
    let model = |chat, vocabulary| ServedModel { name: "x".into(), chat, vocabulary };
    let first = offer(router, vec![model(false, 256)], 1).unwrap();
    assert!(offer(router, vec![model(true, 256)], 1).unwrap_err().contains("has a chat template"));
    assert!(offer(router, vec![model(false, 300)], 1).unwrap_err().contains("300 tokens, not 256"));
    assert_eq!((router.served(), router.workers.len()), (vec![model(false, 256)], 1));
    router.remove_worker(first, "gone");
    offer(router, vec![model(true, 300)], 1).unwrap();
    assert_eq!(router.served(), [model(true, 300)]);
}

#[test]
fn a_lookup_needs_no_slot_and_outlives_its_worker() {
    let router = &mut router();
    join(router, &["x"], 1);
    join(router, &["x"], 1);
    let _busy = [(); 3].map(|()| stream(router, "x"));
    let asked_of = |router: &mut Router| {
        let is_lookup = |command| match command {
            Command::Send(worker, decode_order::Kind::Lookup(_)) => Some(worker),
            _ => None,
        };
        router.commands().into_iter().find_map(is_lookup).unwrap()
    };
    let ask = |router: &mut Router| router.look_up(String::new(), lookup::Kind::Info(TokenizerInfoRequest::default()));
    let id = ask(router).unwrap();
    let first = asked_of(router);
    router.remove_worker(first, "gone");
    let second = asked_of(router);
    let result = lookup_result::Kind::Info(Default::default());
    let kind = Some(progress_entry::Kind::LookedUp(LookupResult { kind: Some(result.clone()) }));
    let entries = vec![ProgressEntry { id: id.0, kind }];
    router.on_report(second, Some(decode_report::Kind::Progress(Progress { entries })));
    assert_eq!(router.take_lookup(id), Some(Ok(result)));

    let id = ask(router).unwrap();
    router.remove_worker(second, "gone");
    assert_eq!(router.take_lookup(id).unwrap().unwrap_err().kind, ErrorKind::Unavailable);
    join(router, &["x", "y"], 1);
    assert_eq!(ask(router).unwrap_err().parameter.as_deref(), Some("model"));
}

#[test]
fn tokens_are_timed_for_each_choice() {
    let router = &mut router();
    let worker = join(router, &["x"], 1);
    router.now = Duration::from_millis(1000);
    let id = ask(router, "x", 256, Delivery::Whole).unwrap();
    for (millis, choice) in [(1100, 0), (1102, 0), (1300, 255), (1304, 255)] {
        router.now = Duration::from_millis(millis);
        report(router, worker, id, choice, token(1));
    }
    let Usage { time_to_first_token: first, time_between_tokens: between, .. } = router.usage()[0].1;
    assert_eq!((first.sum.as_millis(), &first.counts[5..9]), (400, &[0, 1, 0, 1][..]));
    assert_eq!((between.sum.as_millis(), &between.counts[..4]), (6, &[0, 1, 1, 0][..]));
}

/// Workers whose every choice is the tokens 0, 1 and 2, and clients that check it.
#[derive(Default)]
struct Simulation {
    router: Router,
    /// The choices that each worker holds, and the tokens that it has made of each.
    workers: BTreeMap<WorkerId, BTreeMap<(RequestId, u32), u32>>,
    /// What each client has read of each choice, and whether it is awake.
    clients: BTreeMap<RequestId, (Vec<Vec<Kind>>, bool)>,
    completed: u64,
}

impl Simulation {
    fn execute_commands(&mut self) {
        for command in self.router.commands() {
            match command {
                Command::Send(id, decode_order::Kind::Assignment(assignment)) => {
                    let choices = 0..assignment.request.unwrap().n.unwrap();
                    self.workers
                        .entry(id)
                        .or_default()
                        .extend(choices.map(|choice| ((RequestId(assignment.id), choice), 0)));
                }
                Command::Send(id, decode_order::Kind::Cancel(gone)) => {
                    self.workers.entry(id).or_default().retain(|(request, _), _| request.0 != gone);
                }
                Command::Send(id, _) => drop(self.workers.entry(id).or_default()),
                Command::Disconnect(id) => drop(self.workers.remove(&id)),
                Command::Wake(id) => drop(self.clients.get_mut(&id).map(|client| client.1 = true)),
                Command::Emit(..) => {}
            }
        }
    }

    fn decode(&mut self, worker: WorkerId) {
        for ((id, choice), made) in self.workers.get_mut(&worker).map(std::mem::take).unwrap_or_default() {
            report(&mut self.router, worker, id, choice, if made < 3 { token(made) } else { FINISH });
            self.workers.entry(worker).or_default().extend((made < 3).then_some(((id, choice), made + 1)));
        }
    }

    fn read(&mut self, id: RequestId) {
        while let Some((choices, awake @ true)) = self.clients.get_mut(&id) {
            match self.router.take(id) {
                Polled::Nothing => *awake = false,
                Polled::Responses(new) => new.into_iter().for_each(|it| choices[it.choice as usize].extend(it.kind)),
                Polled::End(result) => {
                    let whole = [token(0), token(1), token(2), FINISH];
                    assert!(choices.iter().all(|read| whole.starts_with(read) && (result.is_err() || read.len() == 4)));
                    self.completed += u64::from(result.is_ok());
                    self.leave(id);
                }
            }
        }
    }

    fn leave(&mut self, id: RequestId) {
        self.clients.remove(&id);
        self.router.close(id);
    }

    fn act(&mut self, random: impl Fn(u64) -> usize) {
        let worker = self.workers.keys().nth(random(0) % self.workers.len().max(1)).copied();
        let client = self.clients.keys().nth(random(0) % self.clients.len().max(1)).copied();
        match (random(1) % 40, worker, client) {
            (0..2, ..) => drop(join(&mut self.router, &["x", "y"][..1 + random(2) % 2], 1 + random(3) as u32 % 3)),
            (2, Some(worker), _) => self.router.remove_worker(worker, "killed"),
            (3, Some(worker), _) => self.router.on_report(worker, Some(decode_report::Kind::Leaving(Empty {}))),
            (4, _, Some(client)) => self.leave(client),
            (5, ..) => self.router.tick(),
            (6..12, ..) => {
                let (n, delivery) = (1 + random(2) % 4, [Delivery::Stream, Delivery::Whole][random(3) % 2]);
                let asked = ask(&mut self.router, ["x", "y"][random(4) % 2], n as u32, delivery);
                self.clients.extend(asked.map(|id| (id, (vec![Vec::new(); n], true))));
            }
            (12..28, Some(worker), _) => self.decode(worker),
            (_, _, Some(client)) => self.read(client),
            _ => {}
        }
        self.execute_commands();
        for (id, worker) in &self.router.workers {
            assert_eq!(worker.loads.values().sum::<usize>(), self.workers[id].len());
            let idles =
                |(name, load): (&String, &usize)| *load < worker.slots && !self.router.models[name].queue.is_empty();
            assert!(worker.leaving || !worker.loads.iter().any(idles));
        }
    }
}

#[test]
fn under_any_faults_every_request_ends_whole_or_in_an_error_and_nothing_is_left() {
    let (mut completed, mut moved) = (0, 0);
    for seed in 0..60 {
        println!("seed {seed}");
        let mut fleet = Simulation { router: router(), ..Simulation::default() };
        (0..600).for_each(|turn| fleet.act(|draw| split_mix(split_mix(seed, turn), draw) as usize));
        let last = join(&mut fleet.router, &["x", "y"], 1000);
        for _ in 0..10 {
            fleet.execute_commands();
            fleet.workers.keys().copied().collect::<Vec<_>>().into_iter().for_each(|worker| fleet.decode(worker));
            fleet.execute_commands();
            fleet.clients.keys().copied().collect::<Vec<_>>().into_iter().for_each(|client| fleet.read(client));
        }
        assert!(fleet.clients.is_empty() && fleet.workers[&last].is_empty());
        assert_eq!((fleet.router.open_requests(), fleet.router.queued_requests, fleet.router.queued_bytes), (0, 0, 0));
        assert!(fleet.router.usage().iter().all(|(_, usage)| usage.waiting + usage.running == 0));
        completed += fleet.completed;
        moved += fleet.router.usage().iter().map(|(_, usage)| usage.moved).sum::<u64>();
    }
    assert!(completed > 1000 && moved > 100, "{completed} completed, {moved} moved");
}
