//! `/logs/?query=`, which reads a service's log from the journal, for `enableSystemLogQuery`.

use std::io;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use axum::response::Response;
use futures::StreamExt;
use jiff::Timestamp;
use tokio::net::unix::pipe;
use tokio::process::Command;
use tokio_util::io::ReaderStream;

use super::node_logs::{NODE_LOG_DIRECTORY, plain_text, serve_file};
use super::request::{HttpError, QueryParams};

const MAX_SERVICES: usize = 4;
const MAX_NAME_LENGTH: usize = 256;
const MAX_TAIL_LINES: i64 = 100_000;
const TIMEOUT: Duration = Duration::from_secs(30);

/// As upstream's `nodeLogQuery`: a name with a slash is a file, and any other is a service.
pub(super) async fn serve(params: &QueryParams) -> Result<Response, HttpError> {
    let options = journal_options(params)?;
    let names = params.all("query").filter(|name| !name.trim().is_empty());
    let (files, services): (Vec<_>, Vec<_>) = names.partition(|name| name.contains(['/', '\\']));
    match (&files[..], &services[..]) {
        ([], []) => Err(HttpError::bad_request("query: cannot be empty")),
        ([], services) => serve_services(services, options).await,
        ([file], []) if options.is_empty() => serve_file(file.trim_start_matches('/')).await,
        _ => Err(not_acceptable(
            "query: a file cannot be given with options, services or other files",
        )),
    }
}

async fn serve_services(services: &[&str], options: Vec<String>) -> Result<Response, HttpError> {
    let is_safe = |name: &&str| {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.:@".contains(c);
        name.len() <= MAX_NAME_LENGTH && name.chars().all(is_allowed)
    };
    if services.len() > MAX_SERVICES || !services.iter().all(is_safe) {
        return Err(not_acceptable(
            "query: must be at most 4 names of letters, digits and -_.:@",
        ));
    }
    let units = units_in_journal().await;
    let is_in_journal = |name: &&str| units.lines().any(|unit| unit == format!("{name}.service"));
    match services.iter().find(|name| !is_in_journal(name)) {
        None => stream_journal(services, options).map_err(HttpError::internal),
        Some(name) if services.len() == 1 && options.is_empty() => serve_log_file_of(name).await,
        Some(name) => Err(not_acceptable(format!(
            "query: {name} is not in the journal, so it cannot be given with options or other services"
        ))),
    }
}

/// Looks where a service that does not use the journal usually logs.
async fn serve_log_file_of(service: &str) -> Result<Response, HttpError> {
    for file in [
        service.to_owned(),
        format!("{service}.log"),
        format!("{service}/{service}.log"),
    ] {
        let path = Path::new(NODE_LOG_DIRECTORY).join(&file);
        if tokio::fs::metadata(path)
            .await
            .is_ok_and(|file| file.is_file())
        {
            return serve_file(&file).await;
        }
    }
    Ok(plain_text(
        format!("\nlog not found for {service}\n").into(),
    ))
}

/// One for each line. There are none if journalctl fails.
async fn units_in_journal() -> String {
    let mut command = Command::new("journalctl");
    command.arg("--field=_SYSTEMD_UNIT").kill_on_drop(true);
    match tokio::time::timeout(TIMEOUT, command.output()).await {
        Ok(Ok(output)) => String::from_utf8_lossy(&output.stdout).into_owned(),
        _ => String::new(),
    }
}

/// journalctl's errors, such as for a bad pattern, are a part of the answer. It is killed when the answer ends.
fn stream_journal(services: &[&str], options: Vec<String>) -> io::Result<Response> {
    let (reader, writer) = io::pipe()?;
    let journalctl = Command::new("journalctl")
        .args(["--utc", "--no-pager", "--output=short-precise"])
        .args(services.iter().map(|name| format!("--unit={name}")))
        .args(options)
        .stdin(Stdio::null())
        .stdout(writer.try_clone()?)
        .stderr(writer)
        .kill_on_drop(true)
        .spawn()?;
    let output = ReaderStream::new(pipe::Receiver::from_owned_fd(reader.into())?);
    let until_timeout = output.take_until(async move {
        let _journalctl = journalctl;
        tokio::time::sleep(TIMEOUT).await;
    });
    Ok(plain_text(Body::from_stream(until_timeout)))
}

/// journalctl's flags for the request's filters. Each is one word, so no value can add a flag.
fn journal_options(params: &QueryParams) -> Result<Vec<String>, HttpError> {
    let [since, until] = ["sinceTime", "untilTime"].map(|name| params.parsed::<Timestamp>(name));
    let (since, until) = (since?, until?);
    let boot = params.parsed::<i64>("boot")?;
    let lines = params.parsed::<i64>("tailLines")?;
    if since.zip(until).is_some_and(|(since, until)| since > until) {
        return Err(not_acceptable("untilTime: must be after sinceTime"));
    } else if boot > Some(0) {
        return Err(not_acceptable("boot: must be less than 1"));
    } else if lines.is_some_and(|lines| !(0..=MAX_TAIL_LINES).contains(&lines)) {
        return Err(not_acceptable("tailLines: must be from 0 to 100000"));
    }
    let options = [
        since.map(|time| format!("--since=@{}", time.as_second())),
        until.map(|time| format!("--until=@{}", time.as_second())),
        boot.map(|boot| format!("--boot={boot}")),
        lines.map(|lines| format!("--lines={lines}")),
        params
            .parsed::<String>("pattern")?
            .map(|pattern| format!("--grep={pattern}")),
    ];
    Ok(options.into_iter().flatten().collect())
}

fn not_acceptable(message: impl ToString) -> HttpError {
    HttpError::new(StatusCode::NOT_ACCEPTABLE, message)
}

#[cfg(test)]
mod tests {
    use axum::response::IntoResponse;

    use super::*;

    #[test]
    fn each_filter_is_one_flag() {
        let query = "sinceTime=1970-01-01T01:01:00%2B01:00&untilTime=&boot=-1&tailLines=0&pattern=a+--root=/";
        assert_eq!(
            journal_options(&QueryParams::parse(query)).unwrap(),
            ["--since=@60", "--boot=-1", "--lines=0", "--grep=a --root=/"]
        );
    }

    #[tokio::test]
    async fn a_bad_query_is_refused() {
        let cases = [
            ("query=+", 400),
            ("query=a&tailLines=many", 400),
            ("query=a&sinceTime=yesterday", 400),
            ("query=a&tailLines=100001", 406),
            ("query=a&boot=1", 406),
            ("query=a*", 406),
            ("query=a&query=b&query=c&query=d&query=e", 406),
            ("query=a&query=b/c", 406),
            ("query=/a&tailLines=1", 406),
            ("query=/../../etc/passwd", 404),
        ];
        for (query, status) in cases {
            let response = serve(&QueryParams::parse(query)).await.into_response();
            assert_eq!(response.status(), status, "{query}");
        }
    }
}
