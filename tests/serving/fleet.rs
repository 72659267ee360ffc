//! A test's own server, its workers, and an HTTP client for it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::Duration;

use brood_proto::{Credentials, Server, WorkerStatus};
use serde_json::{Value, json};

use crate::harness::{Process, Sandbox, wait_until};
use crate::tiny;

/// The model `egg` never ends a text, and a seed gives the same one in any batch. `llama` has a chat template, and
/// `bare` has no tokenizer.
pub fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("egg", include_bytes!("../../models/tests/oracle/books-2x64.safetensors"));
    tiny::write(&sandbox.path("llama"), &tiny::sentence_piece());
    sandbox.write("bare/config.json", tiny::config().to_string());
    sandbox.write("bare/model.safetensors", tiny::weights(&tiny::tensors()));
    sandbox
}

/// A short completion from `egg`, with `more` parameters.
pub fn question(more: Value) -> Value {
    let mut body = json!({ "model": "egg", "prompt": "It was", "seed": 1, "max_tokens": 12 });
    more.as_object().unwrap().iter().for_each(|(name, value)| body[name] = value.clone());
    body
}

pub fn endless(model: &str) -> Value {
    question(json!({ "model": model, "stream": true, "max_tokens": u32::MAX }))
}

pub struct Api {
    pub address: String,
    pub headers: Vec<(&'static str, String)>,
}

pub struct Answer {
    pub status: u16,
    pub headers: ureq::http::HeaderMap,
    pub body: String,
}

/// Starts a command that listens.
pub fn listen(command: &mut Command) -> (Process, Api) {
    let mut process = Process::start(command.env("BROOD_THREADS", "1"));
    let address = |log: String| Some(log.split_once("listening at ")?.1.split_once('\n')?.0.to_owned());
    process.wait_for_log("listening at ");
    wait_until("the address", || address(process.log()).is_some());
    let api = Api { address: address(process.log()).unwrap(), headers: Vec::new() };
    (process, api)
}

/// `brood serve`, once it is healthy.
pub fn serve(sandbox: &Sandbox, flags: &str) -> (Process, Api) {
    let (process, api) = listen(&mut sandbox.command(&format!("serve {flags}")));
    wait_until("health", || api.get("/health").status == 200);
    (process, api)
}

/// A coordinator without a run, which takes no slow worker for a lost one.
pub fn coordinator(sandbox: &Sandbox, flags: &str) -> (Process, Api) {
    listen(&mut sandbox.command(&format!("coordinator --worker-timeout 1000 --drain-timeout 1000 {flags}")))
}

impl Api {
    pub fn with(&self, name: &'static str, value: &str) -> Self {
        let headers = self.headers.iter().cloned().chain([(name, value.into())]).collect();
        Self { address: self.address.clone(), headers }
    }

    fn open(&self, method: &str, path: &str, body: String) -> ureq::http::Response<ureq::Body> {
        let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
        let agent = config.timeout_global(Some(Duration::from_secs(300))).build().new_agent();
        let request = ureq::http::Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        let request = self.headers.iter().fold(request, |request, (name, value)| request.header(*name, value));
        if method == "POST" { agent.run(request.body(body).unwrap()) } else { agent.run(request.body(()).unwrap()) }
            .unwrap()
    }

    pub fn call(&self, method: &str, path: &str, body: String) -> Answer {
        let (head, mut body) = self.open(method, path, body).into_parts();
        Answer { status: head.status.as_u16(), headers: head.headers, body: body.read_to_string().unwrap() }
    }

    pub fn get(&self, path: &str) -> Answer {
        self.call("GET", path, String::new())
    }

    pub fn complete(&self, body: &Value) -> Answer {
        self.call("POST", "/v1/completions", body.to_string())
    }

    pub fn chat(&self, body: &Value) -> Answer {
        self.call("POST", "/v1/chat/completions", body.to_string())
    }

    /// Asks for a completion, and reads nothing.
    pub fn send(&self, body: &Value) -> TcpStream {
        let (mut socket, body) = (TcpStream::connect(&self.address).unwrap(), body.to_string());
        let head = format!("POST /v1/completions HTTP/1.0\r\nHost: localhost\r\nContent-Length: {}", body.len());
        socket.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(300))).unwrap();
        socket
    }

    /// Reads a stream on another thread, from its first token on.
    pub fn follow(&self, body: &Value) -> StreamReader {
        let response = self.open("POST", "/v1/completions", body.to_string());
        assert_eq!(response.status(), 200);
        let (leaving, lines) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicUsize::new(0)));
        let (leaves, count) = (leaving.clone(), lines.clone());
        let reading = std::thread::spawn(move || {
            let lines = BufReader::new(response.into_body().into_reader()).lines().map(Result::unwrap);
            let events = lines.take_while(|_| !leaves.load(SeqCst)).filter(|line| !line.is_empty());
            events.inspect(|_| _ = count.fetch_add(1, SeqCst)).last()
        });
        StreamReader { leaving, lines, reading }
    }

    /// A decode worker with `egg`, once it has joined.
    pub fn worker(&self, sandbox: &Sandbox, name: &str, flags: &str) -> Process {
        let worker = sandbox.start(&format!("worker --coordinator {} --name {name} --model egg {flags}", self.address));
        self.wait_for(name, |_| true);
        worker
    }

    #[track_caller]
    pub fn wait_for(&self, name: &str, wanted: impl Fn(&WorkerStatus) -> bool) {
        wait_until(name, || {
            let status = brood_proto::status(&Server::Address(self.address.clone()), &Credentials::default());
            status.is_ok_and(|status| status.workers.iter().any(|worker| worker.name == name && wanted(worker)))
        });
    }
}

impl Answer {
    /// What comes of [`Api::send`].
    pub fn read(mut socket: TcpStream) -> Self {
        let mut text = String::new();
        socket.read_to_string(&mut text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        let header = |(name, value): (&str, &str)| (name.parse().unwrap(), value.parse().unwrap());
        let headers = head.lines().filter_map(|line| line.split_once(": ")).map(header).collect();
        Self { status: head[9..12].parse().unwrap(), headers, body: body.into() }
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.body);
        serde_json::from_str(&self.body).unwrap()
    }

    /// The chunks of a stream that has ended well.
    #[track_caller]
    pub fn chunks(&self) -> Vec<Value> {
        let events = self.body.strip_suffix("data: [DONE]\n\n").unwrap_or_else(|| panic!("{}", self.body));
        events.split_terminator("\n\n").map(|event| serde_json::from_str(&event["data: ".len()..]).unwrap()).collect()
    }

    /// The first choice's, whether it was streamed or not.
    #[track_caller]
    pub fn text(&self) -> String {
        let objects = if self.body.starts_with("data: ") { self.chunks() } else { vec![self.json()] };
        objects.iter().map(|object| object["choices"][0]["text"].as_str().unwrap()).collect()
    }

    /// Checks the status, OpenAI's shape and the message, and returns the parameter at fault.
    #[track_caller]
    pub fn refuses(&self, status: u16, words: &str) -> Value {
        assert_eq!(self.status, status, "{}", self.body);
        let error = &serde_json::from_str::<Value>(&self.body).unwrap()["error"];
        assert!(error["message"].as_str().unwrap().contains(words), "{error}");
        assert!(error["type"].is_string() && error["code"].is_string(), "{error}");
        error.get("param").unwrap().clone()
    }
}

pub struct StreamReader {
    leaving: Arc<AtomicBool>,
    lines: Arc<AtomicUsize>,
    reading: JoinHandle<Option<String>>,
}

impl StreamReader {
    /// Waits for 200 more tokens.
    #[track_caller]
    pub fn goes_on(&self) {
        let goal = self.lines.load(SeqCst) + 200;
        wait_until("more tokens", || self.lines.load(SeqCst) > goal);
    }

    pub fn leave(self) {
        self.leaving.store(true, SeqCst);
        self.reading.join().unwrap();
    }

    #[track_caller]
    pub fn fails(self, words: &str) {
        let last = self.reading.join().unwrap().unwrap();
        assert!(last.starts_with("data: {\"error\"") && last.contains(words), "{last}");
    }
}
