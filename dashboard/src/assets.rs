//! The dashboard's page, embedded. It holds nothing of the run, so it needs no key.

use axum::Router;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;

/// Only this server's own files run or load, no string becomes markup, and no other site may frame the page.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

macro_rules! embed {
    ($($name:literal),* $(,)?) => { &[$((concat!("/assets/", $name), include_str!(concat!("../page/", $name)))),*] };
}

const INDEX: &str = include_str!("../page/index.html");
const ASSETS: &[(&str, &str)] = embed![
    "chart.js",
    "curves.js",
    "dom.js",
    "events.js",
    "format.js",
    "icon.svg",
    "main.js",
    "models.js",
    "overview.js",
    "panels.css",
    "prompt.js",
    "remembered.js",
    "runs.js",
    "samples.js",
    "server.js",
    "theme.css",
    "theme.js",
    "tuning.css",
    "tuning.js",
    "vendor/uplot-1.6.32/LICENSE",
    "vendor/uplot-1.6.32/uPlot.iife.min.js",
    "vendor/uplot-1.6.32/uPlot.min.css",
    "workers.js",
];

pub(super) fn routes() -> Router {
    let files = [("/", INDEX)].into_iter().chain(ASSETS.iter().copied());
    files.fold(Router::new(), |router, (path, text)| {
        let tag = format!("\"{:.16}\"", blake3::hash(text.as_bytes()).to_hex());
        router.route(path, get(async move |request: HeaderMap| respond(path, text, &tag, &request)))
    })
}

/// The browser asks each time whether its copy is current, so a new release shows at once.
fn respond(path: &str, text: &'static str, tag: &str, request: &HeaderMap) -> Response {
    let headers = [
        (header::CONTENT_TYPE, content_type(path)),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-cache"),
        (header::ETAG, tag),
    ];
    match request.get(header::IF_NONE_MATCH).is_some_and(|known| known == tag) {
        true => (StatusCode::NOT_MODIFIED, headers).into_response(),
        false => (headers, text).into_response(),
    }
}

fn content_type(path: &str) -> &'static str {
    match path.rsplit(['.', '/']).next() {
        Some("") => "text/html; charset=utf-8",
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/plain; charset=utf-8",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_file_that_the_page_loads_is_embedded() {
        let quoted_after = |text: &'static str, start: &'static str| {
            text.split(start).skip(1).map(|rest| format!("/assets/{}", rest.split('"').next().unwrap()))
        };
        let imports = ASSETS.iter().flat_map(|(_, text)| quoted_after(text, "from \"./"));
        let loaded: Vec<String> = quoted_after(INDEX, "=\"assets/").chain(imports).collect();
        assert!(loaded.len() > ASSETS.len());
        for path in loaded {
            assert!(ASSETS.iter().any(|&(embedded, _)| embedded == path), "{path}");
        }
    }
}
