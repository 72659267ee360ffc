//! Rewards behind a URL, on servers that the tests run.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::mpsc;

use serde_json::Value;

use super::*;

/// The status line and headers, and the body. Without one the connection is closed.
type Reply = Option<(&'static str, String)>;

/// Answers each request with what `handle` makes of its number and its JSON, and returns the URL.
fn serve(mut handle: impl FnMut(usize, Value) -> Reply + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/score", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for (number, stream) in listener.incoming().enumerate() {
            let mut stream = BufReader::new(stream.unwrap());
            let headers: Vec<_> =
                stream.by_ref().lines().map(|line| line.unwrap()).take_while(|line| !line.is_empty()).collect();
            assert!(headers[0].starts_with("POST /score "));
            let len = headers.iter().find_map(|line| line.strip_prefix("content-length: ")).unwrap();
            let request = serde_json::from_reader(stream.by_ref().take(len.parse().unwrap())).unwrap();
            if let Some((status, body)) = handle(number, request) {
                let head = format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}", body.len());
                let _ = write!(stream.get_mut(), "{head}\r\n\r\n{body}");
            }
        }
    });
    url
}

fn echo(request: &Value) -> Reply {
    Some(("200 OK", request["answer"].to_string()))
}

fn score(sandbox: &Sandbox, url: String) -> Result<Scores> {
    sandbox.score(&sandbox.start(&[url], &[]).unwrap())
}

#[test]
fn a_url_gets_the_arguments_of_trl_and_needs_no_python() {
    let mut sandbox = Sandbox::with_data([json!({"prompt": [{"role": "user", "content": "q"}], "answer": 2.5})]);
    sandbox.options.python = "absent-python".into();
    let (sender, requests) = mpsc::channel();
    let url = serve(move |_, request| {
        sender.send(request.clone()).unwrap();
        echo(&request)
    });
    assert_eq!(totals(score(&sandbox, url)), [Some(2.5)]);
    let expected = json!({
        "prompts": [[{"role": "user", "content": "q"}]],
        "completions": [[{"role": "assistant", "content": "a0"}]],
        "completion_ids": [[0, 7]],
        "trainer_state": {"global_step": 3, "max_steps": 12, "epoch": 0.5},
        "answer": [2.5],
    });
    assert_eq!(requests.recv().unwrap(), expected);
}

#[test]
fn a_url_is_weighed_with_functions() {
    let sandbox = Sandbox::new();
    let file = sandbox.write("rewards.py", "def reward(answer): return answer");
    let pool = sandbox.start(&[serve(|_, request| echo(&request)), format!("{file}:reward")], &[3.0, -2.0]).unwrap();
    assert_eq!(totals(sandbox.score(&pool)), ANSWERS);
}

#[test]
fn passing_failures_are_retried() {
    let sandbox = Sandbox::with_data([json!({"prompt": "q", "answer": 1})]);
    let url = serve(|number, request| match number {
        0 => Some(("503 Busy", String::new())),
        1 => Some(("429 Slow down\r\nretry-after: 0", String::new())),
        2 => Some(("500 Oops", String::new())),
        3 => None,
        _ => echo(&request),
    });
    assert_eq!(totals(score(&sandbox, url)), [Some(1.0)]);
}

#[test]
fn the_answer_that_a_server_fails_on_is_found() {
    let cases = [
        (Some(("500 Oops", "ZeroDivisionError")), r#"answered with HTTP 500 ("ZeroDivisionError")"#),
        (None, "gave no response"),
        (Some(("200 OK", "[NaN]")), "must be finite"),
        (Some(("200 OK", r#"["1"]"#)), "must be a number"),
        (Some(("200 OK", "[]")), "length 0, not 1"),
        (Some(("200 OK", "<html>")), "must return a list"),
    ];
    let mut sandbox = Sandbox::new();
    for (reply, cause) in cases {
        let url = serve(move |_, request| match request["answer"].as_array().unwrap().contains(&json!(4)) {
            true => reply.map(|(status, body)| (status, body.to_owned())),
            false => echo(&request),
        });
        sandbox.options.on_error = OnError::Stop;
        assert_says(failure(score(&sandbox, url.clone())), &[cause, "data.jsonl:5"]);
        sandbox.options.on_error = OnError::Skip;
        assert_eq!(totals(score(&sandbox, url)), [Some(0.0), Some(1.0), Some(2.0), Some(3.0), None, Some(5.0)]);
    }
}

#[test]
fn a_server_that_takes_nothing_is_an_error_even_under_skip() {
    let mut sandbox = Sandbox::new();
    sandbox.options.on_error = OnError::Skip;
    sandbox.options.timeout = Duration::from_secs(1);
    for (status, cause) in
        [("404 No", "HTTP 404"), ("307 Moved\r\nlocation: /", "redirects"), ("503 Busy", "tried for")]
    {
        let error = score(&sandbox, serve(move |_, _| Some((status, String::new())))).unwrap_err();
        assert!(matches!(error, Error::Unavailable { .. }), "{error}");
        assert_says(error, &[cause]);
    }
}

#[test]
fn a_server_that_hangs_times_out_or_is_cancelled() {
    let mut sandbox = Sandbox::with_data([json!({"prompt": "q"})]);
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", silent.local_addr().unwrap());
    sandbox.options.timeout = Duration::from_secs(600);
    let pool = sandbox.start(std::slice::from_ref(&url), &[]).unwrap();
    let mut job = pool.job(TrainerState::default());
    job.submit(sandbox.answers()).unwrap();
    let _request = silent.accept().unwrap();
    assert!(matches!(job.collect(|| true), Err(Error::Cancelled)));
    drop(pool);

    sandbox.options.timeout = Duration::from_secs(1);
    assert!(matches!(failure(score(&sandbox, url)).fault, Fault::TimedOut { .. }));
}
